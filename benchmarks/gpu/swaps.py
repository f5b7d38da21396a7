"""Swap adapters in a model on a GPU, and replace its weights, beside one copy of those weights."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from safetensors.torch import load_file

import weight_loader as wl
from benchmarks import limits, targets
from benchmarks.gpu import common
from benchmarks.gpu.common import GPU, Scale, Tensors
from benchmarks.report import figure

_CASES = [
    (16, torch.bfloat16, "device"),
    (16, torch.float32, "device"),
    (128, torch.bfloat16, "device"),
    (16, torch.bfloat16, "host"),
]


def _check(model: Tensors, base: Tensors, adapter: Path, scale: Scale) -> None:
    factors = load_file(adapter / "adapter_model.safetensors")
    for name in list(scale.linears())[-7:]:
        up, down = (factors[f"base_model.model.{name}.lora_{k}.weight"].to(GPU) for k in "BA")
        exact = base[f"{name}.weight"].double() + 2 * up.double() @ down.double()
        if (model[f"{name}.weight"] != exact.bfloat16()).float().mean() > 0.001:
            raise ValueError(f"wrong: {name} is not the rounded sum")


def _in_turn(swapper: wl.LoraSwapper) -> Callable[[], None]:
    names = cycle("ab")
    return lambda: swapper.activate(next(names))


def _updates(model: Tensors, base: Tensors, folder: Path, scale: Scale) -> None:
    common.write_checkpoint(folder, scale.llama())
    size = common.size_of(scale.llama())
    copy = common.timed(limits.pinned_copy(size, str(GPU)))[0]
    common.print_header("update", "whole, ms", "against one copy from pinned memory")
    for label, source in (("from a cached checkpoint", folder), ("from the GPU's memory", base)):
        for tensor in model.values():
            tensor.zero_()
        seconds = common.timed(partial(wl.LoraSwapper(model).update, source))[0]
        common.check(model, base)
        common.print_row(label, [figure(seconds * 1e3), figure(seconds / copy, "x")])


def main() -> int:
    options = common.parse("swaps", __doc__)
    scale, trials = options.scale, 2 * options.trials
    base = common.true_values(scale.llama())
    model = {name: tensor.clone() for name, tensor in base.items()}
    size = sum(model[f"{name}.weight"].nbytes for name in scale.linears())
    source, target = (torch.empty(size, dtype=torch.uint8, device=GPU) for _ in range(2))
    bounds = {
        "device": common.median_seconds(partial(target.copy_, source), trials),
        "host": common.median_seconds(limits.pinned_copy(size, str(GPU)), 3),
    }
    del source, target
    print(
        f"One copy of the {size / 1e9:.3g} GB that adapters change takes "
        f"{figure(bounds['device'] * 1e3)} ms on the device, and {figure(bounds['host'] * 1e3)} ms "
        f"from pinned memory. The target at rank 16 is {targets.GPU_SWAP_COPIES}x the first."
    )
    common.print_header("swap", "add, ms", "first swap, ms", "swap, ms", "against one copy")
    for rank, dtype, keep in _CASES:
        kind = str(dtype).removeprefix("torch.")
        folders = [
            common.write_adapter(options.data / f"lora-{rank}-{kind}-{n}", scale, rank, dtype, n)
            for n in range(2)
        ]
        swapper = wl.LoraSwapper(model, keep=keep)
        swapper.add("a", folders[0])
        added = common.timed(partial(swapper.add, "b", folders[1]))[0]
        first = common.timed(partial(swapper.activate, "b"))[0]
        seconds = common.median_seconds(_in_turn(swapper), trials)
        _check(model, base, folders[1], scale)
        swapper.activate(None)
        common.check(model, base)
        cells = [figure(value * 1e3) for value in (added, first, seconds)]
        label = f"rank {rank}, {kind}, keep={keep}"
        common.print_row(label, [*cells, figure(seconds / bounds[keep], "x")])
    del swapper
    _updates(model, base, options.data / "llama", scale)
    return 0


if __name__ == "__main__":
    sys.exit(main())
