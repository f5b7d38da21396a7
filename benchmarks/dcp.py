"""A torch.distributed.checkpoint from several ranks, whole and sliced, beside torch's reader."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.data import Workload
from benchmarks.digests import digest_all
from benchmarks.targets import Target
from benchmarks.trials import Conditions, Contender, Timed

Tensors = dict[str, torch.Tensor]
Load = Callable[[Path, bool], Tensors]

_NATIVE, _SHARDS = "native", "safetensors"
_METHOD = (
    "{} gloo ranks save each tensor split by rows, as FSDP2 does. The files are cached, and each "
    "contender first loads a tiny checkpoint. Reading the metadata and allocating the results are "
    "on the clock. A sliced load takes the first half of each tensor's rows, as the first of two "
    "ranks would; its rate still counts all of the checkpoint's bytes."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("dcp", __doc__)
    add = parser.add_argument
    add("--size", type=arguments.gigabytes, default=data.DEFAULT_GB, metavar="GB")
    add("--ranks", type=arguments.count, default=3, help="that save the checkpoint")
    options = parser.parse_args(argv)

    workloads = data.llm(options.data, options.size), data.rehearsal(options.data)
    folder, small = _saved(workloads, options.ranks)
    comparisons = []
    for sliced in (False, True):
        stored = _read(workloads[0])
        expected = digest_all({n: t[_half(t.shape)] if sliced else t for n, t in stored.items()})
        del stored
        for kind in (_NATIVE, _SHARDS):
            ready = partial(partial, _rehearsed, folder / kind, small / kind, sliced)
            contenders = [
                Contender("weight_loader", "ours", ready(_ours), "weight_loader"),
                Contender("torch", "peer", ready(_torch)),
            ]
            files = tuple((folder / kind).iterdir())
            conditions = Conditions(files, workloads[0].nbytes, spawn=options.spawn)
            case = f"{kind}, {'sliced' if sliced else 'whole'}"
            comparisons.append(
                trials.compare(case, contenders, conditions, expected, options.trials)
            )
    report.write(
        options.out / "dcp",
        {"Distributed checkpoints, GB/s": report.comparison_table(comparisons)},
        comparisons,
        [
            Target(f"{c.case}, against torch's reader", c.against_peer, targets.DCP_SPEEDUP)
            for c in comparisons
        ],
        f"{trials.method(options.trials, options.spawn)} {_METHOD.format(options.ranks)}",
        machine.describe(options.data),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _read(workload: Workload) -> Tensors:
    return {name: tensor for file in workload.files for name, tensor in load_file(file).items()}


def _half(shape: Sequence[int]) -> slice:
    return slice(0, -(-shape[0] // 2))


def _saved(workloads: Sequence[Workload], ranks: int) -> list[Path]:
    """For each workload, a folder that holds both kinds of save. Reused if there."""
    folders = [one.source.with_name(f"dcp-{ranks}-{one.source.name}") for one in workloads]
    drafts = {
        folder.with_name(f"{folder.name}.partial").resolve(): workload
        for folder, workload in zip(folders, workloads, strict=True)
        if not folder.exists()
    }
    for draft in drafts:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
    if drafts:
        torch.multiprocessing.spawn(_save_on_rank, (ranks, drafts), ranks)
    for draft in drafts:
        os.replace(draft, draft.with_suffix(""))
    return folders


def _save_on_rank(rank: int, ranks: int, drafts: dict[Path, Workload]) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(next(iter(drafts)) / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    for draft, workload in drafts.items():
        tensors = {
            name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
            for name, tensor in _read(workload).items()
        }
        dcp.save(tensors, checkpoint_id=draft / _NATIVE)
        writer = dcp.HuggingFaceStorageWriter(str(draft / _SHARDS), save_distributed=True)
        dcp.save(tensors, storage_writer=writer)
    dist.destroy_process_group()


def _rehearsed(folder: Path, small: Path, sliced: bool, load: Load) -> Timed:
    warnings.simplefilter("ignore")  # torch warns that it loads in one process
    load(small, sliced)
    return partial(load, folder, sliced)


def _ours(folder: Path, sliced: bool) -> Tensors:
    import weight_loader

    return weight_loader.load(folder, slices=(lambda info: _half(info.shape)) if sliced else None)


def _torch(folder: Path, sliced: bool) -> Tensors:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    is_native = folder.name == _NATIVE
    reader = (dcp.FileSystemReader if is_native else dcp.HuggingFaceStorageReader)(str(folder))
    metadata, tensors, items = reader.read_metadata(), {}, []
    for name, entry in metadata.state_dict_metadata.items():
        rows = _half(entry.size).stop if sliced else entry.size[0]
        tensors[name] = torch.empty(rows, *entry.size[1:], dtype=entry.properties.dtype)
        chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(entry.size)), tensors[name].shape)
        items += create_read_items_for_chunk_list(name, entry, [chunk])
    # What dcp.load does on one rank, which needs no process group to take a part.
    (planner := dcp.DefaultLoadPlanner()).set_up_planner(tensors, metadata, True)
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(dcp.LoadPlan(items), planner).wait()
    return tensors


if __name__ == "__main__":
    sys.exit(main())
