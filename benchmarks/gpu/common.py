"""What the GPU benchmarks share: their options, their models and their clock."""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import arguments

GPU = torch.device("cuda:0")
Tensors = dict[str, torch.Tensor]
Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]

_SHARDS = 4


@dataclass(frozen=True)
class Scale:
    """Llama-3-8B, or a toy of the same form for the double of CUDA."""

    layers: int = 32
    hidden: int = 4096
    vocabulary: int = 128_256
    small_tensors: int = 30_720
    experts: int = 3072  # matrices of the FP8 mixture, each with its scales

    def linears(self) -> dict[str, tuple[int, int]]:
        hidden, inner = self.hidden, self.hidden * 7 // 2
        layer = {
            **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
            **{f"self_attn.{name}_proj": (hidden // 4, hidden) for name in "kv"},
            **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
            "mlp.down_proj": (hidden, inner),
        }
        return {f"model.layers.{n}.{k}": v for n in range(self.layers) for k, v in layer.items()}

    def llama(self) -> Specs:
        shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (self.vocabulary, self.hidden)}
        for name, shape in self.linears().items():
            shapes[name] = shape
            if name.endswith("down_proj"):
                layer = name.removesuffix(".mlp.down_proj")
                for norm in ("input_layernorm", "post_attention_layernorm"):
                    shapes[f"{layer}.{norm}"] = (self.hidden,)
        shapes |= {"model.norm": (self.hidden,), "lm_head": (self.vocabulary, self.hidden)}
        return {f"{name}.weight": (shape, torch.bfloat16) for name, shape in shapes.items()}

    def small(self) -> Specs:
        side = self.hidden // 32
        names = (f"experts.{n}.weight" for n in range(self.small_tensors))
        return dict.fromkeys(names, ((side, side), torch.bfloat16))

    def fp8(self) -> Specs:
        shape, specs = (self.hidden * 3 // 16, self.hidden // 2), {}
        for n in range(self.experts):
            specs[f"experts.{n}.weight"] = shape, torch.float8_e4m3fn
            blocks = tuple(-(-length // 128) for length in shape)
            specs[f"experts.{n}.weight_scale_inv"] = blocks, torch.float32
        return specs


TINY = Scale(layers=2, hidden=64, vocabulary=96, small_tensors=24, experts=4)


def parse(module: str, description: str | None, *steps: str) -> argparse.Namespace:
    parser = arguments.parser(f"gpu.{module}", description)
    parser.add_argument("--tiny", action="store_true", help="a toy size, whose speeds mean nothing")
    if steps:
        parser.add_argument("step", choices=steps)
    options = parser.parse_args()
    options.scale = TINY if options.tiny else Scale()
    options.data /= "gpu-tiny" if options.tiny else "gpu"
    return options


def size_of(specs: Specs) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs.values())


@cache
def _pool(nbytes: int) -> torch.Tensor:
    generator = torch.Generator(GPU).manual_seed(0)
    values = torch.randn(nbytes // 2, generator=generator, device=GPU, dtype=torch.bfloat16)
    return values.mul_(0.02).view(torch.uint8)


def true_values(specs: Specs) -> Tensors:
    """Each tensor is its own stretch of one seeded run of values, so any process can check it."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs.values()]
    pool = _pool(max(sizes) + 256 * len(sizes))
    return {
        name: pool[256 * number :][:size].view(dtype).view(shape)
        for number, ((name, (shape, dtype)), size) in enumerate(
            zip(specs.items(), sizes, strict=True)
        )
    }


def check(found: Tensors, expected: Tensors, dtype: torch.dtype | None = None) -> None:
    if found.keys() != expected.keys():
        raise ValueError("wrong: the names differ")
    for name, tensor in expected.items():
        wanted, got = tensor.to(dtype or tensor.dtype), found[name]
        same_kind = (got.shape, got.dtype, got.device) == (wanted.shape, wanted.dtype, GPU)
        if not (same_kind and torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))):
            raise ValueError(f"wrong: {name} differs")


def shard_paths(folder: Path) -> list[Path]:
    return [folder / f"model-{n + 1:05}-of-{_SHARDS:05}.safetensors" for n in range(_SHARDS)]


def write_checkpoint(folder: Path, specs: Specs) -> None:
    """With safetensors. The index comes last, so an interrupted run leaves nothing to reuse."""
    if (index := folder / "model.safetensors.index.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    values, paths, total, done, shard_of = (
        true_values(specs),
        shard_paths(folder),
        size_of(specs),
        0,
        {},
    )
    for name, tensor in values.items():
        shard_of[name], done = paths[done * _SHARDS // total], done + tensor.nbytes

    def write(path: Path) -> None:
        save_file({name: values[name].cpu() for name in values if shard_of[name] == path}, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    with ThreadPoolExecutor(_SHARDS) as pool:
        list(pool.map(write, paths))
    index.write_text(json.dumps({"weight_map": {n: path.name for n, path in shard_of.items()}}))


def write_adapter(folder: Path, scale: Scale, rank: int, dtype: torch.dtype, seed: int) -> Path:
    """PEFT's layout, on every linear layer."""
    folder.mkdir(parents=True, exist_ok=True)
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, (rows, columns) in scale.linears().items():
        for key, shape in (("lora_A", (rank, columns)), ("lora_B", (rows, rank))):
            values = torch.rand(shape, generator=generator).sub_(0.5).mul_(0.05)
            factors[f"base_model.model.{name}.{key}.weight"] = values.to(dtype)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def timed(work: Callable[[], object]) -> tuple[float, object]:
    torch.cuda.synchronize(GPU)
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize(GPU)
    return time.perf_counter() - start, result


def median_seconds(work: Callable[[], object], trials: int) -> float:
    return statistics.median(timed(work)[0] for _ in range(trials))


def print_row(label: str, cells: Iterable[str]) -> None:
    print(f"| {' | '.join([label, *cells])} |", flush=True)


def print_header(label: str, *columns: str) -> None:
    print()
    print_row(label, columns)
    print_row("---", ["--:"] * len(columns))
