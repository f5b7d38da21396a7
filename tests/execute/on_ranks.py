"""Run by test_ranks.py under torchrun. Every rank checks its own results."""

import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.support import assert_same

folder = Path(sys.argv[1])
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, world, everyone = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
checkpoint = wl.open(folder / "model")
stored = {
    n: t for shard in (folder / "model").glob("*.safetensors") for n, t in load_file(shard).items()
}
total = sum(tensor.nbytes for tensor in stored.values())
SMALL = {"staging_bytes": 2 << 20}
adapter = wl.open_adapter(folder / "lora.safetensors")


def counted(function):
    """Its result, and the bytes and calls that the kernel saw this process read."""

    def counters():
        fields = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(fields["rchar"]), int(fields["syscr"])

    before, result, after = counters(), function(), counters()
    return result, after[0] - before[0], after[1] - before[1]


def own_part(axis):
    def part(info):
        if axis >= len(info.shape):
            return None
        length = info.shape[axis]
        return (*[slice(None)] * axis, slice(rank * length // world, (rank + 1) * length // world))

    return part


def parts_equal_the_slices_of_a_whole_load():
    fused = checkpoint.load(dtype=torch.float16, lora=adapter)
    assert not torch.equal(fused["wide.weight"], stored["wide.weight"].half())
    for axis in range(3):
        part = own_part(axis)
        for whole, options in ((stored, {}), (fused, {"dtype": torch.float16, "lora": adapter})):
            expected = {name: t[part(checkpoint[name]) or ...] for name, t in whole.items()}
            assert_same(checkpoint.load(slices=part, **options), expected)


def rows_read_only_themselves_and_columns_take_few_reads():
    rows, size, _ = counted(lambda: checkpoint.load("wide", slices=own_part(0)))
    assert 0 <= size - rows["wide.weight"].nbytes < 8192
    _, size, calls = counted(lambda: checkpoint.load("wide", slices=own_part(1)))
    assert size < stored["wide.weight"].nbytes + 8192 and calls < 60  # it has 1,001 rows


def each_rank_reads_its_share(group=everyone):
    for options in ({}, SMALL, {"staging_bytes": (rank + 1) << 20}):
        loaded, size, _ = counted(lambda o=options: checkpoint.load(group=group, **o))
        assert_same(loaded, stored)
        assert list(loaded) == list(checkpoint)
        assert size == pytest.approx(total / group.size(), rel=0.03)
    assert checkpoint.plan(group=group).read_bytes == pytest.approx(total / group.size(), rel=0.03)


def sharing_works_with_every_other_option():
    options = {
        "dtype": torch.float16,
        "lora": adapter,
        "slices": {"wide.weight": (slice(3, 900), slice(5, 700))},
    }
    calls = []
    streamed = checkpoint.stream(
        group=everyone, progress=lambda *call: calls.append(call), **options, **SMALL
    )
    assert_same(dict(streamed), checkpoint.load(**options))
    assert calls[-1][0] == calls[-1][1]
    model = {name: torch.empty_like(tensor) for name, tensor in stored.items()}
    model["wide.weight"] = torch.empty(stored["wide.weight"].shape[::-1]).T
    checkpoint.load_into(model, group=everyone, **SMALL)
    assert_same(model, stored)
    assert checkpoint.load([], group=everyone) == {}
    views = wl.load(folder / "views.pt", group=everyone)
    assert_same(views, torch.load(folder / "views.pt", weights_only=True))


def only_the_given_group_takes_part():
    pair = dist.new_group([world - 2, world - 1])
    if rank >= world - 2:
        each_rank_reads_its_share(pair)
    dist.barrier()


def a_rank_that_fails_makes_every_rank_raise():
    last = rank == world - 1
    with pytest.raises(wl.CheckpointError, match="absent"):
        wl.load(folder / ("absent" if last else "model"), group=everyone)
    with pytest.raises(wl.MismatchError, match="nope"):
        checkpoint.stream("nope" if last else None, group=everyone)
    with pytest.raises(wl.DeviceError, match="cuda:99"):
        checkpoint.load(device="cuda:99" if last else "cpu", group=everyone)
    for differing in ({"prefix": "wide"}, {"dtype": torch.float16}, {"lora": adapter}):
        with pytest.raises(wl.MismatchError, match="every rank must ask for the same"):
            checkpoint.load(group=everyone, **differing if last else {})

    dora = load_file(folder / "lora.safetensors")
    name = next(name for name in dora if "wide.lora_A" in name).replace("lora_A.weight", "")
    dora[name + "lora_magnitude_vector"] = torch.full((1001,), 2.0 if last else 1.0)
    save_file(dora, own_dora := folder / f"dora{rank}.safetensors")
    with pytest.raises(wl.MismatchError, match="every rank must ask for the same"):
        checkpoint.load(group=everyone, lora=own_dora)

    own_copy = folder / f"rank{rank}.pt"
    torch.save(stored, own_copy)

    def truncate(done, total):
        if last and done:
            os.truncate(own_copy, 0)

    with pytest.raises(wl.CheckpointError, match=rf"rank{world - 1}\.pt changed"):
        wl.load(own_copy, group=everyone, progress=truncate, staging_bytes=1 << 19)

    stream = checkpoint.stream(group=everyone, **SMALL)
    if last:
        stream.close()
    else:
        with pytest.raises(wl.WeightLoaderError, match="closed early"):
            list(stream)
    assert_same(checkpoint.load(group=everyone), stored)


def a_deferred_load_reads_each_byte_once():
    def own(tensor, axis):
        return tensor.tensor_split(world, axis)[rank] if tensor.dim() > 1 else tensor

    def load(weights, axis):
        return {n: torch.empty(own(t, axis).shape).copy_(own(t, axis)) for n, t in weights.items()}

    def deferred(axis, **options):
        with checkpoint.deferred(group=everyone, **SMALL, **options) as weights:
            return load(weights, axis)

    deferred(0)
    for axis in (0, 1, -1):
        loaded, size, _ = counted(partial(deferred, axis))
        assert_same(loaded, load(stored, axis))
        dist.all_reduce(size := torch.tensor(size))
        assert size < 1.05 * total, (axis, size, total)
    assert_same(deferred(1, lora=adapter), load(checkpoint.load(lora=adapter), 1))
    with pytest.raises(wl.MismatchError, match="differs from rank 0"):
        deferred(1, lora={adapter: rank + 1})
    with (
        pytest.raises(wl.WeightLoaderError if rank else KeyError, match="absent"),
        checkpoint.deferred(group=everyone) as weights,
    ):
        kept = weights["wide.weight" if rank else "absent"]
    with checkpoint.deferred(group=everyone) as weights:
        kept = weights["wide.weight"]
    assert_same(kept, stored["wide.weight"])


def a_rank_that_dies_makes_the_others_raise():
    def die(done, total):
        if rank == world - 1 and done:
            os._exit(0)

    with pytest.raises(wl.CheckpointError, match="lost the other ranks"):
        checkpoint.load(group=everyone, progress=die, **SMALL)


checkpoint.load(group=everyone)  # so that no import is counted as a read
parts_equal_the_slices_of_a_whole_load()
rows_read_only_themselves_and_columns_take_few_reads()
each_rank_reads_its_share()
sharing_works_with_every_other_option()
a_deferred_load_reads_each_byte_once()
only_the_given_group_takes_part()
a_rank_that_fails_makes_every_rank_raise()
a_rank_that_dies_makes_the_others_raise()
(folder / f"passed{rank}").touch()
os._exit(0)
