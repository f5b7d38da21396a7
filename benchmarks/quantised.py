"""Decode block FP8, and quantise to it, beside safetensors followed by torch's operations."""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.digests import digest_all
from benchmarks.process import call_fresh
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Conditions, Contender, Timed

Tensors = dict[str, torch.Tensor]

_FILE, _SCALES, _BLOCK, _STAGING = "model.safetensors", "_scale_inv", 128, 64 << 20
_METHOD = (
    " The weights are {layers} layer(s) of a Llama of width {width}, cached. The peer maps the "
    "file, and takes one weight at a time through the operations that transformers and vLLM use: "
    "a view in blocks, fp32 arithmetic and a cast. Ours has staging_bytes of 64 MiB. Rates count "
    "the bytes of the bf16 weights."
)


def _shapes(layers: int, width: int) -> data.Shapes:
    inner, narrow = width * 7 // 2, max(_BLOCK, width // 4)
    layer = {"q": (width, width), "k": (narrow, width), "v": (narrow, width), "o": (width, width)}
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"layers.{n}.{k}_proj.weight": v for n in range(layers) for k, v in layer.items()}


def _in_blocks(weight: torch.Tensor) -> torch.Tensor:
    return weight.float().view(len(weight) // _BLOCK, _BLOCK, -1, _BLOCK)


def _quantize_with_torch(file: Path) -> Tensors:
    result = {}
    with safe_open(file, "pt") as stored:
        for name in stored.offset_keys():
            blocks = _in_blocks(weight := stored.get_tensor(name))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            result[name] = (blocks / scales).to(torch.float8_e4m3fn).view(weight.shape)
            result[name + _SCALES] = scales[:, 0, :, 0].contiguous()
    return result


def _dequantize_with_torch(file: Path) -> Tensors:
    result = {}
    with safe_open(file, "pt") as stored:
        for name in (name for name in stored.offset_keys() if not name.endswith(_SCALES)):
            codes, scales = stored.get_tensor(name), stored.get_tensor(name + _SCALES)
            blocks = _in_blocks(codes) * scales[:, None, :, None]
            result[name] = blocks.bfloat16().view(codes.shape)
    return result


def _quantize(file: Path) -> Tensors:
    import weight_loader as wl

    return wl.load(file, quantize="fp8-block", staging_bytes=_STAGING)


def _dequantize(file: Path) -> Tensors:
    import weight_loader as wl

    return wl.load(file, dequantize=True, staging_bytes=_STAGING)


def _rehearsed(load: Callable[[Path], Tensors], small: Path, file: Path) -> Timed:
    load(small)
    return partial(load, file)


def _files(root: Path, layers: int, width: int) -> tuple[Path, Path]:
    """In bf16 and in block FP8."""
    [floats] = data.generate(root / f"linear-{layers}x{width}", _shapes(layers, width), 1).files
    folder = root / f"linear-{layers}x{width}-fp8"
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        save_file(_quantize_with_torch(floats), folder / _FILE)
        stated = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
        (folder / "config.json").write_text(json.dumps({"quantization_config": stated}))
    return floats, folder / _FILE


def _expected(load: Callable[[Path], Tensors], file: Path) -> tuple[dict[str, str], int]:
    result = load(file)
    return digest_all(result), sum(tensor.nbytes for tensor in result.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("quantised", __doc__)
    parser.add_argument("--layers", type=arguments.count, default=2)
    parser.add_argument("--width", type=int, default=4096, choices=[256, 1024, 2048, 4096, 8192])
    options = parser.parse_args(argv)
    small = call_fresh(partial(_files, options.data, 1, 256))
    large = call_fresh(partial(_files, options.data, options.layers, options.width))
    size, goals, outputs = data.describe(large[0]).nbytes, [], {}
    comparisons: list[Comparison] = []
    for case, which, ours, theirs in (
        ("quantise", 0, _quantize, _quantize_with_torch),
        ("dequantise", 1, _dequantize, _dequantize_with_torch),
    ):
        files = small[which], large[which]
        contenders = [
            Contender("weight_loader", "ours", partial(_rehearsed, ours, *files)),
            Contender("safetensors and torch", "peer", partial(_rehearsed, theirs, *files)),
        ]
        expected, outputs[case] = call_fresh(partial(_expected, theirs, files[1]))
        conditions = Conditions(files[1:], size, spawn=options.spawn)
        comparisons.append(
            c := trials.compare(case, contenders, conditions, expected, options.trials)
        )
        peak = next((result.peak_bytes for result in c.finished("ours")), None)
        extra = report.mebibytes(peak and peak - outputs[case])
        goals += [
            Target(f"{case}, against torch", c.against_peer, targets.RECODE_SPEEDUP),
            Target(f"{case}, memory over the output", extra, _STAGING >> 20, " MiB", at_most=True),
        ]
    report.write(
        options.out / "quantised",
        {"GB/s of bf16 weights": report.comparison_table(comparisons)},
        comparisons,
        goals,
        trials.method(options.trials, options.spawn) + _METHOD.format(**vars(options)),
        machine.describe(large[0]),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


if __name__ == "__main__":
    sys.exit(main())
