"""Load onto a GPU with weight_loader and its peers, beside the bare link and the bare disk."""

import gc
import importlib.util
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open

from benchmarks import host, limits, targets
from benchmarks.gpu import common
from benchmarks.gpu.common import GPU, Scale, Specs, Tensors
from benchmarks.process import TrialError, call_fresh
from benchmarks.report import figure

_LAYER = "model.layers.1."


@dataclass(frozen=True)
class Case:
    label: str
    model: str = "llama"
    dtype: torch.dtype | None = None
    into: bool = False  # an engine's case: the parameters are there already
    prefix: str = ""
    cold: bool = False

    def specs(self, scale: Scale) -> Specs:
        every: Specs = getattr(scale, self.model)()
        return {name: spec for name, spec in every.items() if name.startswith(self.prefix)}


STEPS = {
    "cached": [
        Case("cached"),
        Case("into a model", into=True),
        Case("cast to f16", dtype=torch.float16),
        Case("FP8 mixture", "fp8"),
        Case("32 KiB tensors", "small"),
        Case("one layer", prefix=_LAYER),
    ],
    "cold": [Case("cold", cold=True)],
}

Pairs = Iterator[tuple[str, torch.Tensor]]
# Makes the call to time, from the case, the folder, and the model to fill if there is one.
Loader = Callable[[Case, Path, Tensors | None], Callable[[], Tensors]]


def _ours(case: Case, folder: Path, model: Tensors | None) -> Callable[[], Tensors]:
    import weight_loader as wl

    def fill() -> Tensors:
        assert model is not None
        with wl.open(folder) as checkpoint:
            checkpoint.load_into(model)
        return model

    if case.prefix:  # layer after layer comes from one open checkpoint
        return partial(wl.open(folder).load, case.prefix, device=GPU)
    return fill if model else partial(wl.load, folder, device=GPU, dtype=case.dtype)


def _peer(
    read: Callable[[list[str], str, bool], Pairs], case: Case, folder: Path, model: Tensors | None
) -> Callable[[], Tensors]:
    """`read` may lend its tensors where they are about to be cast or copied."""

    def load() -> Tensors:
        paths = list(map(str, common.shard_paths(folder)))
        pairs = read(paths, case.prefix, bool(model or case.dtype))
        if model:
            return {name: model[name].copy_(tensor) for name, tensor in pairs}
        return (
            {name: tensor.to(case.dtype) for name, tensor in pairs} if case.dtype else dict(pairs)
        )

    return load


def _prefetch(threads: int, paths: list[str], prefix: str, may_lend: bool) -> Pairs:
    with ExitStack() as stack:
        loaders = []
        for path in paths:
            file = stack.enter_context(safe_open(path, "pt"))
            if plan := dict.fromkeys(
                name for name in file.offset_keys() if name.startswith(prefix)
            ):
                loader = file.prefetch(plan if prefix else None, device=str(GPU), threads=threads)
                loaders.append(stack.enter_context(loader))
        for loader in loaders:
            yield from loader


def _instant_tensor(paths: list[str], prefix: str, may_lend: bool) -> Pairs:
    import instanttensor

    only = {"tensor_filter": [prefix + "*"]} if prefix else {}
    with instanttensor.safe_open(paths, "pt", GPU, copy=not may_lend, **only) as file:
        yield from file.tensors()


def _fastsafetensors(paths: list[str], prefix: str, may_lend: bool) -> Pairs:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, str(GPU), nogds=True)
    if prefix:
        loader.set_tensor_filter(lambda name: name.startswith(prefix))
    loader.add_filenames({0: paths})
    staged = loader.copy_files_to_device()
    yield from ((n, staged.get_tensor(n)) for n in loader.get_keys() if n.startswith(prefix))
    staged.close()
    loader.close()


@dataclass(frozen=True)
class Contender:
    name: str
    module: str
    load: Loader
    environment: tuple[tuple[str, str], ...] = ()
    steps: tuple[str, ...] = ("cached", "cold")


_INSTANT, _FAST = partial(_peer, _instant_tensor), partial(_peer, _fastsafetensors)
OURS = Contender("weight_loader", "weight_loader", _ours)
# InstantTensor and fastsafetensors bypass the page cache unless they are told not to.
PEERS = [
    Contender("safetensors prefetch", "safetensors", partial(_peer, partial(_prefetch, 4))),
    Contender("InstantTensor", "instanttensor", _INSTANT, steps=("cold",)),
    Contender(
        "InstantTensor, buffered",
        "instanttensor",
        _INSTANT,
        (("INSTANTTENSOR_BACKEND", "BUFFERED"),),
        ("cached",),
    ),
    Contender("fastsafetensors", "fastsafetensors", _FAST, steps=("cold",)),
    Contender(
        "fastsafetensors, buffered",
        "fastsafetensors",
        _FAST,
        (("FASTSAFETENSORS_ODIRECT", "0"),),
        ("cached",),
    ),
]


def _measure(
    contender: Contender, step: str, root: Path, scale: Scale, trials: int
) -> list[float | str]:
    """GB/s, or what went wrong, for each case."""
    os.environ.update(contender.environment)
    results: list[float | str] = []
    for case in STEPS[step]:
        try:
            results.append(_rate(contender, case, root / case.model, scale, trials))
        except Exception as error:
            print(f"{contender.name}, {case.label}: {error!r}", file=sys.stderr)
            results.append("wrong" if str(error).startswith("wrong") else "failed")
    return results


def _rate(contender: Contender, case: Case, folder: Path, scale: Scale, trials: int) -> float:
    specs, seconds = case.specs(scale), []
    expected = {
        n: t for n, t in common.true_values(getattr(scale, case.model)()).items() if n in specs
    }
    model = {name: torch.zeros_like(t) for name, t in expected.items()} if case.into else None
    load = contender.load(case, folder, model)
    for trial in range(trials):
        if case.cold:
            host.evict(common.shard_paths(folder))
        gc.collect()
        torch.cuda.empty_cache()  # so that each trial pays for its memory, as a server's start does
        elapsed, loaded = common.timed(load)
        seconds.append(elapsed)
        if trial == trials - 1:
            common.check(loaded, expected, case.dtype)
        del loaded
    return common.size_of(specs) / statistics.median(seconds) / 1e9


def _limits(step: str, root: Path, scale: Scale) -> dict[str, float]:
    for case in STEPS[step]:
        common.write_checkpoint(root / case.model, getattr(scale, case.model)())
        if not case.cold:
            host.cache(common.shard_paths(root / case.model))
    size, paths = common.size_of(scale.llama()), tuple(common.shard_paths(root / "llama"))
    rates = {
        "pinned copy": size / common.median_seconds(limits.pinned_copy(size, str(GPU)), 3) / 1e9
    }
    if step == "cold":
        host.evict(paths)
        rates["share left in the page cache"] = host.cached_share(paths)
        rates["bare disk"] = size / common.timed(limits.disk(paths))[0] / 1e9
    else:
        rates["bare page cache"] = size / common.median_seconds(limits.page_cache(paths), 3) / 1e9
    return rates


def main() -> int:
    options = common.parse("loads", __doc__, *STEPS)
    step, cases = options.step, STEPS[options.step]
    given = step, options.data, options.scale
    bare = call_fresh(partial(_limits, *given))
    print(", ".join(f"{name}: {figure(rate)}" for name, rate in bare.items()))
    common.print_header("GB/s", *(case.label for case in cases))
    rows: dict[str, list[float | str]] = {}
    for contender in (c for c in (OURS, *PEERS) if step in c.steps):
        row: list[float | str] = ["not installed"] * len(cases)
        if importlib.util.find_spec(contender.module):
            try:
                row = call_fresh(partial(_measure, contender, *given, options.trials))
            except TrialError as error:
                row = [str(error)] + [""] * (len(cases) - 1)
        rows[contender.name] = row
        common.print_row(contender.name, (c if isinstance(c, str) else figure(c) for c in row))

    ours = rows.pop(OURS.name)
    if any(isinstance(cell, str) for cell in ours):
        return 1
    columns = zip(*rows.values(), strict=True)
    best = [max((c for c in column if not isinstance(c, str)), default=0) for column in columns]
    limit = min(bare["pinned copy"], bare.get("bare disk", bare["pinned copy"]))
    for label, bounds in (
        (f"against the fastest peer (target {targets.GPU_OVER_PEERS}x)", best),
        (f"against the hardware (target {targets.GPU_OF_HARDWARE}x)", [limit] * len(cases)),
    ):
        pairs = zip(ours, bounds, strict=True)
        common.print_row(label, (figure(float(a) / b, "x") if b else "" for a, b in pairs))
    return 0


if __name__ == "__main__":
    sys.exit(main())
