"""`weights.target`: an engine gets reloads, swaps and updates from the code that loads it."""

import gc
import weakref

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same, randn, write_file
from weight_loader.target import Target


def recorded(shape, stored, load):
    """Loads one checkpoint tensor into one parameter, as a model's own code would."""
    weight = torch.zeros(shape)
    with wl.open({"stored": stored}).deferred() as weights:
        load(weight, weights["stored"])
    return weights.target, weight


def fused_and_transposed(ranks):
    def load(weight, stored):
        for block, values in zip(weight.chunk(3), stored.t().chunk(3), strict=True):
            block.copy_(values.chunk(ranks)[-1])

    return load


def padded(weight, stored):
    weight[:3].copy_(stored[4:])
    weight[3:].fill_(0)


def stacked_experts(weight, stored):
    for half in range(2):
        for expert, values in enumerate(stored.mT.chunk(2, 1)[half]):
            weight[expert].chunk(2)[half].copy_(values[2:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("shape", "whole", "load", "count"),
    [
        ((9, 4), (6, 4), lambda weight, stored: weight[3:6].copy_(stored.narrow(0, 3, 3)), 1),
        ((4, 3), (4, 6), lambda weight, stored: weight.copy_(stored[:, 3:]), 1),
        ((1, 1, 4), (4,), lambda weight, stored: weight.copy_(stored.view(1, 1, 4)), 1),
        ((30,), (7, 4), lambda weight, stored: weight[2:14].copy_(stored[1:4].flatten()), 1),
        ((2, 6), (6, 4), lambda weight, stored: weight.copy_(stored.t().contiguous()[2:]), 1),
        ((5, 4), (7, 4), padded, 1),
        ((12, 4), (4, 12), fused_and_transposed(1), 1),
        ((6, 4), (4, 12), fused_and_transposed(2), 3),
        ((3, 4, 5), (3, 5, 8), stacked_experts, 2),
    ],
)
def test_load_into_gives_what_the_loading_code_would(shape, whole, load, count, mode):
    with mode():
        target, weight = recorded(shape, randn(*whole), load)
    assert len(Target(target).views) == count
    wl.open({"stored": (newer := randn(*whole, seed=1))}).load_into(target)
    load(expected := torch.zeros(shape), newer)
    assert_same(weight, expected)
    with pytest.raises(wl.MismatchError, match="was loaded as"):
        wl.open({"stored": randn(*(size + 1 for size in whole))}).load_into(target)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "load",
    [
        lambda weight, stored: weight.copy_(stored + 1),
        lambda weight, stored: weight.copy_(stored.view(2, 2, 4).transpose(0, 1).reshape(4, 4)),
        lambda weight, stored: weight[:2].copy_(stored[::2]),
        lambda weight, stored: weight.copy_(stored[0]),
        lambda weight, stored: weight.copy_(stored).mul_(2),
        lambda weight, stored: weight.copy_(stored)[1].zero_(),
        lambda weight, stored: weight.copy_(stored).t().contiguous(),
        lambda weight, stored: torch.empty(4, 4).copy_(weight.copy_(stored)),
    ],
)
def test_values_that_a_swap_would_miss_are_refused(load, mode):
    with mode():
        target, _weight = recorded((4, 4), randn(4, 4), load)
    with pytest.raises(wl.MismatchError, match=r"transformed as it loads|changed or copied after"):
        wl.open({"stored": randn(4, 4)}).load_into(target)


def test_the_recording_keeps_no_memory_alive_and_notices_a_replaced_parameter():
    target, weight = recorded((4,), randn(4), torch.Tensor.copy_)
    storage = weakref.ref(weight.untyped_storage())
    weight.data = weight.data.clone()
    gc.collect()
    assert storage() is None
    with pytest.raises(wl.MismatchError, match="no longer in the memory"):
        wl.open({"stored": randn(4)}).load_into(target)


def engine(weights, device):
    """One rank: two blocks of a packed weight, some columns, and a weight that it transforms."""
    up, down = torch.zeros(16, 16, device=device), torch.zeros(16, 16, device=device)
    for block, values in zip(up.chunk(2), weights["up.weight"].chunk(2), strict=True):
        block.copy_(values[8:])
    down.copy_(weights["down.weight"][:, 16:])
    return {"up": up, "down": down, "square": weights["square.weight"] * 2}


@pytest.mark.parametrize("keep", ["host", "disk", None])
def test_a_swapper_takes_it_as_a_model(tmp_path, device, keep):
    base, adapter = state(Net()), factors(("up", "down", "lm_head"))
    ckpt = wl.open(write_file(tmp_path / "model.safetensors", base))
    with ckpt.deferred() as weights:
        model = engine(weights, device)
    swapper = wl.LoraSwapper(weights.target, *((ckpt, keep) if keep else ()))
    swapper.add("a", folder := write_peft(tmp_path / "a", adapter))
    with pytest.raises(wl.AdapterError, match=r"square.weight.*transformed"):
        swapper.add("b", write_peft(tmp_path / "b", factors(("square",))))
    with swapper.use("a"):
        assert_same(model, engine(fused(base, (adapter, 1)), device))

    newer = state(Net(seed=1))
    with pytest.raises(wl.MismatchError, match=r"square.weight.*transformed"):
        swapper.update(newer)
    newer["square.weight"] = base["square.weight"]
    swapper.update({n: t for n, t in newer.items() if n != "square.weight"}, partial=True)
    assert_same(model, engine(fused(newer, (adapter, 1)), device))
    swapper.activate(None)
    assert_same(model, engine(newer, device))
    ckpt.load_into(weights.target, rename={"square.weight": None}, lora=folder)
    assert_same(model, engine(fused(base, (adapter, 1)), device))


def test_a_transposed_copy_that_is_kept_is_part_of_it():
    with wl.open({"stored": randn(2, 3, 4)}).deferred() as weights:
        kept = weights["stored"].permute(1, 2, 0).contiguous()
    wl.open({"stored": (newer := randn(2, 3, 4, seed=1))}).load_into(weights.target)
    assert_same(kept, newer.permute(1, 2, 0))


def test_assigned_tensors_are_part_of_it(tmp_path):
    base, adapter, model = state(Net(seed=1)), factors(), Net().to("meta")
    with wl.open(write_file(tmp_path / "model.safetensors", base)).deferred() as weights:
        model.up.weight = torch.nn.Parameter(torch.empty(0))
        model.up.weight.data = weights["up.weight"]
        others = {name: weights[name] for name in weights if name != "up.weight"}
        model.load_state_dict(others, strict=False, assign=True)
    swapper = wl.LoraSwapper(weights.target)
    swapper.add("a", write_peft(tmp_path / "a", adapter))
    swapper.activate("a")
    assert_same(state(model), fused(base, (adapter, 1)))
