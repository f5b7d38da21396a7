"""What a new process with an empty Triton cache pays once, on a model too small to matter."""

import os
import sys
import tempfile
from functools import partial

import torch

import weight_loader as wl
from benchmarks.gpu import common
from benchmarks.gpu.common import GPU, TINY
from benchmarks.report import figure


def main() -> int:
    root = common.parse("first_calls", __doc__).data
    common.write_checkpoint(root / "toy", TINY.llama())
    adapter = common.write_adapter(root / "toy-lora", TINY, 16, torch.bfloat16, 0)
    model = {name: tensor.clone() for name, tensor in common.true_values(TINY.llama()).items()}
    swapper = wl.LoraSwapper(model, keep="device")
    load = partial(wl.load, root / "toy", device=GPU)
    calls = {
        "load": (load, load),
        "load with a cast": (partial(load, dtype=torch.float16),) * 2,
        "add": [partial(swapper.add, name, adapter) for name in "ab"],
        "swap": [partial(swapper.activate, name) for name in "ab"],
    }
    common.print_header("call", "first, ms", "second, ms")
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for label, pair in calls.items():
            common.print_row(label, [figure(common.timed(call)[0] * 1e3) for call in pair])
    return 0


if __name__ == "__main__":
    sys.exit(main())
