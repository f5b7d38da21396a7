"""One load by each loader, written the fastest way that its interface allows."""

import inspect
import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from benchmarks.data import Workload
from benchmarks.digests import Digests, digest, raw_bytes
from benchmarks.trials import Contender, Timed

Tensors = dict[str, torch.Tensor]

# What `dtype=` promises, stated again here so that the reference owes nothing to our code.
_CAST_FROM = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SCALES = ("weight_scale", "weight_scale_inv", "input_scale", "k_scale", "v_scale")
_NEVER_CAST = (*_SCALES, "scales", "absmax", "quant_map")

# These peers read with O_DIRECT even when the data is cached, unless told not to.
_BUFFERED = {
    "fastsafetensors": {"FASTSAFETENSORS_ODIRECT": "0"},
    "runai_model_streamer": {"RUNAI_STREAMER_FS_STRATEGY": "io_uring_buffered,sync_buffered"},
}


@dataclass(frozen=True)
class Job:
    workload: Workload
    device: str = "cpu"
    dtype: torch.dtype | None = None

    def dtype_of(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        if self.dtype and tensor.dtype in _CAST_FROM and name.split(".")[-1] not in _NEVER_CAST:
            return self.dtype
        return tensor.dtype


def reference(job: Job) -> Digests:
    """What every contender must return: safetensors' tensors, cast by torch on the CPU."""
    digests = {}
    for path in job.workload.files:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                tensor = file.get_tensor(name)
                digests[name] = digest(tensor.to(job.dtype_of(name, tensor)))
    return digests


def rehearsed(load: Callable[[Job], object], job: Job, rehearsal: Workload) -> Timed:
    """Load a tiny checkpoint first, so that lazy imports and kernel builds precede the clock."""
    load(replace(job, workload=rehearsal))
    return partial(load, job)


def owning(job: Job, rehearsal: Workload, cold: bool) -> list[Contender]:
    """Those that load into memory that the process owns."""
    ready = partial(partial, rehearsed, job=job, rehearsal=rehearsal)
    contenders = [
        Contender("weight_loader", "ours", ready(ours), "weight_loader"),
        Contender("safetensors mmap", "peer", ready(_safetensors_mmap)),
        Contender("safetensors pread", "peer", ready(_safetensors_pread)),
        Contender("fastsafetensors", "peer", ready(_fastsafetensors), "fastsafetensors"),
        Contender("Run:ai streamer", "peer", ready(_runai), "runai_model_streamer"),
    ]
    if job.dtype is None and job.device == "cpu":  # otherwise it is the same as the last
        cloning = ready(partial(_runai, may_own=False))
        contenders.append(Contender("Run:ai + clone", "peer", cloning, "runai_model_streamer"))
    if not cold:
        contenders += [
            Contender(f"{c.name}, buffered", "tuned", partial(_tuned, c), c.module)
            for c in contenders
            if c.module in _BUFFERED and "clone" not in c.name
        ]
    return contenders


def _tuned(contender: Contender) -> Timed:
    os.environ.update(_BUFFERED[contender.module])
    return contender.prepare()


def mapping(job: Job, rehearsal: Workload) -> list[Contender]:
    """Those that only map the files. Every page is then touched, or nothing would be read."""
    ready = partial(partial, rehearsed, job=job, rehearsal=rehearsal)
    return [
        Contender("weight_loader", "ours", ready(_ours_mapped), "weight_loader"),
        Contender("safetensors mmap", "peer", ready(_safetensors_mapped)),
    ]


def ours(job: Job) -> Tensors:
    import weight_loader

    return weight_loader.load(job.workload.source, device=job.device, dtype=job.dtype)


def _ours_mapped(job: Job) -> Tensors:
    import weight_loader

    return _touched(weight_loader.load(job.workload.source, io="mmap"))


def _safetensors_mapped(job: Job) -> Tensors:
    return _touched({k: v for path in job.workload.files for k, v in load_file(path).items()})


def _safetensors_mmap(job: Job) -> Tensors:
    tensors: Tensors = {}
    for path in job.workload.files:
        tensors |= _finish(job, load_file(path, job.device).items(), owned=job.device != "cpu")
    return tensors


def _safetensors_pread(job: Job) -> Tensors:
    if "backend" not in inspect.signature(load_file).parameters:
        raise RuntimeError("the pread backend needs safetensors 0.8 or later")
    tensors: Tensors = {}
    for path in job.workload.files:
        with safe_open(path, "pt", job.device, backend="pread") as file:
            if job.dtype:  # one at a time, so that the allocator can reuse the uncast tensor
                pairs = ((name, file.get_tensor(name)) for name in file.offset_keys())
                tensors |= _finish(job, pairs, owned=True)
            else:
                tensors |= file.get_tensors()
    return tensors


def _fastsafetensors(job: Job) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader  # type: ignore[import-untyped]

    loader = SafeTensorsFileLoader(None, job.device, nogds=True)
    loader.add_filenames({0: [str(path) for path in job.workload.files]})
    staged = loader.copy_files_to_device()
    # From 0.5 its tensors keep their buffer alive; before that they dangle once it is closed.
    owned = "borrowed_tensors" in inspect.signature(loader.copy_files_to_device).parameters
    tensors = _finish(job, ((name, staged.get_tensor(name)) for name in loader.get_keys()), owned)
    staged.close()
    loader.close()
    return tensors


def _runai(job: Job, may_own: bool = True) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer  # type: ignore[import-untyped]

    paths = [str(path) for path in job.workload.files]
    with SafetensorsStreamer() as streamer:
        # Newer versions can hand their buffers over, which saves the clone. A cast or a copy to a
        # GPU makes a new tensor anyway, and is quicker from buffers that are reused.
        can_own = "owned" in inspect.signature(streamer.stream_files).parameters
        owned = may_own and can_own and job.dtype is None and job.device == "cpu"
        streamer.stream_files(paths, **({"owned": owned} if can_own else {}))
        return _finish(job, streamer.get_tensors(), owned)


def _finish(job: Job, pairs: Iterable[tuple[str, torch.Tensor]], owned: bool) -> Tensors:
    """Move and cast a peer's tensors. A borrowed one is copied once: a cast needs no clone."""
    if owned and job.dtype is None:
        return dict(pairs)
    if job.device != "cpu":  # cast there: torch would do a move with a cast on the CPU
        pairs = ((name, tensor.to(job.device, copy=not owned)) for name, tensor in pairs)
        owned = True
    return {name: tensor.to(job.dtype_of(name, tensor), copy=not owned) for name, tensor in pairs}


def _touched(tensors: Tensors) -> Tensors:
    for tensor in tensors.values():
        data = raw_bytes(tensor)
        data[:: mmap.PAGESIZE].sum()
        data[-1:].sum()
    return tensors
