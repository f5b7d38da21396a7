"""Run on three gloo ranks: fills models of DTensors. Sizes leave some shards short, or empty."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, init_device_mesh, zeros
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import weight_loader as wl
from tests.lora.handmade import Net, assert_near, factors, fused
from tests.support import assert_same

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
mesh = init_device_mesh("cpu", (3,))
checkpoint, stored = wl.open(folder / "net.safetensors"), load_file(folder / "net.safetensors")


def gathered(model):
    tensors = model if isinstance(model, dict) else model.state_dict()
    return {
        name: getattr(tensor, "full_tensor", tensor.clone)() for name, tensor in tensors.items()
    }


def sharded(device="cpu", tied=False):
    model = Net(tied, seed=1).to(device)
    if tied:
        model.lm_head.weight = model.embed.weight
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


for device in ("cpu", "meta"):
    model, totals = sharded(device), []
    checkpoint.load_into(model, progress=lambda _, total, seen=totals: seen.append(total))
    assert_same(gathered(model), stored)
    assert totals[-1] == sum(parameter.to_local().nbytes for parameter in model.parameters())
    inputs = torch.ones(2, 16)
    expected = torch.nn.functional.linear(inputs, stored["up.weight"], stored["up.bias"])
    assert_same(model.up(inputs), expected)


def negate(_, tensors, prefix, *__):
    tensors[f"{prefix}weight"] = -tensors[f"{prefix}weight"]


for device in ("cpu", "meta"):
    (model := sharded(device)).up.register_load_state_dict_pre_hook(negate)
    checkpoint.load_into(model)
    assert_same(gathered(model), stored | {"up.weight": -stored["up.weight"]})

model = parallelize_module(Net(seed=1), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
checkpoint.load_into(model, lora=folder / "dora")
assert_near(gathered(model), fused(stored, (factors(dora=True), 1)))

checkpoint.load_into(model)
swapper = wl.LoraSwapper(model, checkpoint, keep="disk")
swapper.add("dora", folder / "dora")
swapper.activate("dora")
assert_near(gathered(model), fused(stored, (factors(dora=True), 1)))
swapper.activate(None)
assert_same(gathered(model), stored)

with pytest.raises(wl.AdapterError, match="are tied"):
    checkpoint.load_into(sharded(tied=True), lora=folder / "head")

tensors = {"short": torch.arange(10.0).view(2, 5), "packed": torch.arange(24.0).view(12, 2)}
for placement in (Shard(0), Shard(1), Replicate()):
    views = {
        n: zeros(t.shape, device_mesh=mesh, placements=[placement]) for n, t in tensors.items()
    }
    wl.open(tensors).load_into(views)
    assert_same(gathered(views), tensors)

shard, halves = torch.zeros(4, 2), [_StridedShard(0, split_factor=2)]
packed = type(views["packed"]).from_local(shard, mesh, halves, shape=(12, 2), stride=(2, 1))
wl.open(tensors).load_into({"packed": packed}, names="packed")
assert_same(packed.to_local(), tensors["packed"].view(2, 3, 2, 2)[:, rank].reshape(4, 2))

with pytest.raises(wl.MismatchError, match="Redistribute"):
    partial = zeros(2, 5, device_mesh=mesh, placements=[Partial()])
    wl.open(tensors).load_into({"short": partial}, names="short")
dist.destroy_process_group()
