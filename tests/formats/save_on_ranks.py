"""Run on four gloo ranks: saves distributed checkpoints, and loads from a dict of DTensors."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import weight_loader as wl
from tests.support import randn, random_bits


def whole_tensors():
    return {
        "rows": randn(12, 6, dtype=torch.bfloat16),
        "more_rows": randn(12, 6, dtype=torch.bfloat16, seed=1),
        "uneven": randn(10, 3, seed=2),
        "short": randn(1, 5, seed=3),
        "columns": randn(5, 14, dtype=torch.float16, seed=4),
        "grid": randn(7, 3, 9, seed=5),
        "half_replicated": random_bits((6, 4), torch.int64),
        "plain": random_bits((3, 3), torch.uint8),
        "scalar": torch.tensor(1.5),
    }


def distributed_tensors():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = dict.fromkeys(("rows", "more_rows", "uneven", "short"), (line, [Shard(0)])) | {
        "columns": (line, [Shard(1)]),
        "grid": (square, [Shard(0), Shard(2)]),
        "half_replicated": (square, [Replicate(), Shard(0)]),
    }
    return {
        name: distribute_tensor(tensor, *layouts[name]) if name in layouts else tensor
        for name, tensor in whole_tensors().items()
    }


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 2))


def even_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.Linear(20, 8))


def save_even_shards(root):
    weights = fully_shard(even_model(), mesh=init_device_mesh("cpu", (4,))).state_dict()
    for name, distributed in (("even", True), ("overwritten", False)):
        writer = dcp.HuggingFaceStorageWriter(str(root / name), save_distributed=distributed)
        dcp.save(weights, storage_writer=writer)
    # Whichever rank wrote last, leave the first one's chunks: their offsets show nothing.
    if dist.get_rank() == 0:
        name = "model-00001-of-00001.safetensors"
        shutil.copy(root / "even" / f"shard-00001-{name}", root / "overwritten" / name)


def load_dtensors(tensors, root):
    checkpoint, rank = wl.open(tensors), dist.get_rank()
    name = list(tensors)[rank]
    seen = {"whole": checkpoint.load()}
    seen["own"] = checkpoint.load(names=name, slices={name: slice(rank, None)})
    tensors["rows"].mul_(2)
    try:
        checkpoint.load()
    except wl.CheckpointError as error:
        seen["stale"] = str(error)
    torch.save(seen, root / f"gathered-{rank}.pt")


def save_a_training_run(folder):
    """FSDP2 on three of the ranks, nested as torch's own recipe has it."""
    mesh = DeviceMesh("cpu", [0, 1, 2])
    if dist.get_rank() < 3:
        model = fully_shard(small_model(), mesh=mesh)
        weights, moments = get_state_dict(model, torch.optim.Adam(model.parameters()))
        state = {"app": {"model": weights, "optim": moments}, "epoch": 3}
        dcp.save(state, checkpoint_id=folder, process_group=mesh.get_group())


def main(root):
    dist.init_process_group("gloo")
    tensors = distributed_tensors()
    dcp.save(tensors, checkpoint_id=root / "native")
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(root / "split", False))
    dcp.save(tensors, checkpoint_id=root / "uncoordinated", use_collectives=False)
    numbers = dict.fromkeys(tensors, 1) | {"more_rows": 2, "plain": 3}
    for name, mapping in (("shards", None), ("numbered", numbers)):
        writer = dcp.HuggingFaceStorageWriter(str(root / name), mapping, save_distributed=True)
        dcp.save(tensors, storage_writer=writer)
    save_a_training_run(root / "run")
    save_even_shards(root)
    load_dtensors(tensors, root)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
