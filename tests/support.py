"""What many tests share. Expected values come from torch and safetensors, never from our code."""

import json
import os
import struct
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from weight_loader.devices import host

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
ON_DOUBLE = "CUDA_DOUBLE_LIBRARY" in os.environ

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def random_bits(shape, dtype, seed=0):
    size = (torch.Size(shape).numel() * dtype.itemsize,)
    top = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(top, size, dtype=torch.uint8, generator=generator)
    return data.view(dtype).reshape(shape) if data.numel() else torch.empty(shape, dtype=dtype)


def bits(tensor):
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if not flat.numel():
        return torch.empty(0, dtype=torch.uint8)
    return (
        flat.as_strided((1,), (1,)).view(torch.uint8)
        if len(flat) == 1
        else flat.contiguous().view(torch.uint8)
    )


def assert_same(actual, expected, any_nan=False):
    """Bit for bit: two tensors, or two dicts of them. `any_nan` lets one NaN stand for another."""
    if not isinstance(expected, torch.Tensor):
        assert sorted(actual) == sorted(expected)
        for name in expected:
            try:
                assert_same(actual[name], expected[name], any_nan)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype} {actual.shape}, not {expected.dtype} {expected.shape}"
    )
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if any_nan and expected.dtype in FLOATS:
        assert torch.equal(actual.isnan(), expected.isnan()), "the NaNs are in other places"
        actual, expected = (t.masked_fill(t.isnan(), 0) for t in (actual, expected))
    assert torch.equal(bits(actual), bits(expected)), "the bits differ"


def layers(count=3, width=32, dtype=torch.bfloat16, seed=0):
    """The tensors of a small model."""
    shapes = {"embed.weight": (50, width), "norm.weight": (width,)}
    for layer in range(count):
        shapes |= {f"layers.{layer}.weight": (width, width), f"layers.{layer}.bias": (width,)}
    return {
        name: randn(*shape, dtype=dtype, seed=seed * 1000 + number)
        for number, (name, shape) in enumerate(shapes.items())
    }


def write_file(path, tensors, metadata=None):
    save_file(tensors, path, metadata)
    return path


def write_shards(folder, tensors, count=2):
    """A sharded checkpoint with an index."""
    folder.mkdir(parents=True, exist_ok=True)
    names, weight_map = list(tensors), {}
    for shard in range(count):
        file = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        own = names[shard * len(names) // count : (shard + 1) * len(names) // count]
        save_file({name: tensors[name] for name in own}, folder / file)
        weight_map |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def write_raw(path, header, data=b""):
    """A safetensors file with any header at all: a dict, or its bytes."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def misalign(path):
    """Moves a safetensors file's data to an odd offset, as old writers left it."""
    content = path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    return write_raw(path, content[8:end] + b" ", content[end:])


def can_be_cold(path):
    return not host.direct_io_refusal(path) and os.stat(path).st_dev != os.stat("/dev/shm").st_dev


def make_cold(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def run_python(code, *arguments, timeout=300, **environment):
    """Runs code in a fresh process, and returns what it printed."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def open_resources():
    """Descriptors and threads, native ones too."""
    counts = None
    # A thread that was joined stays listed for a moment, so look until the answer settles.
    while counts != (
        counts := (len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")))
    ):
        time.sleep(0.02)
    return counts
