"""Count the copies, launches and waits of a load and a swap of Llama-3-8B. Run `make gpu-counts`.

It needs the double of CUDA, set to count work without doing it. The checkpoint is a sparse file.
"""

import json
import math
import os
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cuda_double
import torch

import weight_loader as wl
from benchmarks import targets
from benchmarks.gpu import common
from benchmarks.gpu.common import GPU, Specs


def write_sparse(path: Path, specs: Specs) -> Path:
    header, end = {}, 0
    for name, (shape, _) in specs.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)
    return path


def count(work: Callable[[], object]) -> dict[str, int]:
    cuda_double.reset_counters()
    work()
    seen = cuda_double.counters()
    return {
        "copies": seen["copies"],
        "launches": seen["kernels"],
        "host waits": seen["stream_syncs"] + seen["event_syncs"] + seen["device_syncs"],
        "bytes uploaded": seen["h2d_pinned_bytes"] + seen["h2d_pageable_bytes"],
        "pinnings": seen["pinnings"],
    }


def main() -> int:
    """Exits with 1 if a count is over its bound."""
    scale, over = common.parse("counts", __doc__).scale, False

    def report(label: str, work: Callable[[], object], bounds: dict[str, int]) -> None:
        nonlocal over
        seen = count(work)
        over |= any(seen[name] > bound for name, bound in bounds.items())
        limits = (f" (at most {bounds[name]:,})" if name in bounds else "" for name in seen)
        common.print_row(
            label, (f"{n:,}{limit}" for n, limit in zip(seen.values(), limits, strict=True))
        )

    common.print_header("work", *count(lambda: None))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoint = wl.open(write_sparse(folder / "model.safetensors", scale.llama()))
        for threads in (16, 32, 96):
            bounds = targets.GPU_LOAD_COUNTS | ({"pinnings": 0} if threads > 16 else {})
            options = {"device": GPU, "threads": threads, "io": "direct"}
            report(f"load, {threads} threads", lambda o=options: checkpoint.load(**o), bounds)
        report("stream", lambda: sum(1 for _ in checkpoint.stream(device=GPU, io="direct")), {})
        model = {n: torch.empty(s, dtype=d, device=GPU) for n, (s, d) in scale.llama().items()}
        swapper = wl.LoraSwapper(model, keep="device")
        for seed, key in enumerate("ab"):
            swapper.add(key, common.write_adapter(folder / key, scale, 16, torch.bfloat16, seed))
        swapper.activate("a")
        report("swap", lambda: swapper.activate("b"), targets.GPU_SWAP_COUNTS)
        report("new strength", lambda: swapper.activate({"b": 0.5}), targets.GPU_SWAP_COUNTS)
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
