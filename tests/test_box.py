import random

import torch

from weight_loader.box import Box, tiles


def any_slices(generator, shape, most_step):
    ends = [sorted(generator.choices(range(size + 1), k=2)) for size in shape]
    return tuple(slice(start, stop, generator.randint(1, most_step)) for start, stop in ends)


def test_boxes_compose_and_intersect_as_indexing_does():
    generator, whole = random.Random(0), torch.arange(7 * 9 * 5).view(7, 9, 5)
    for _ in range(500):
        outer = Box.whole(whole.shape).narrow(any_slices(generator, whole.shape, 3))
        assert whole[outer].shape == outer.shape
        inner = any_slices(generator, outer.shape, 2)
        assert torch.equal(whole[outer.narrow(inner)], whole[outer][inner])

        chunk = Box(any_slices(generator, whole.shape, 1))
        shared = whole[outer][torch.isin(whole[outer].contiguous(), whole[chunk].flatten())]
        assert torch.equal(whole[outer][outer.inside(chunk)].flatten(), shared)


def test_boxes_tile_a_tensor_only_if_they_fill_each_element_once():
    generator, seen = random.Random(0), set()
    for _ in range(3000):
        boxes = [Box(any_slices(generator, (2, 3), 1)) for _ in range(generator.randint(1, 5))]
        counts = torch.zeros(2, 3)
        for box in boxes:
            counts[box] += 1
        seen.add(is_tiling := tiles(boxes, (2, 2)))
        assert is_tiling == (counts.tolist() == [[1, 1, 0]] * 2)
    assert seen == {True, False}
