"""Memory, descriptors and threads, each measured in a process of its own."""

import json
import os
import struct

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, make_cold, run_python, write_shards

pytestmark = pytest.mark.resources

MIB = 1 << 20
PRELUDE = """
import gc, re, resource, sys, torch, weight_loader as wl
from tests.support import open_resources
def counter(key, file="status"):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/" + file).read())[1])
def resident(): return counter("VmRSS") >> 10
def peak(): return counter("VmHWM") >> 10
"""


def measure(code, *arguments):
    lines = "\n".join(line.removeprefix(" " * 8) for line in code.splitlines())
    return [int(word) for word in run_python(PRELUDE + lines, *arguments).split()]


def write_sparse(path, sizes):
    """A checkpoint of zeros that takes no room on the disk."""
    header, end = {}, 0
    for number, size in enumerate(sizes):
        header[f"layers.{number}.w"] = {
            "dtype": "BF16",
            "shape": [size // 2],
            "data_offsets": [end, end := end + size],
        }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)
    return path


def test_memory_stays_within_bounds_and_goes_back_as_tensors_are_dropped(tmp_path):
    path = write_sparse(
        tmp_path / "m.safetensors", [48 * MIB, *[5 * MIB] * 60, 48 * MIB, 8 * MIB, 40 * MIB]
    )
    streamed, loaded, halved, dropped = measure(
        """
        checkpoint = wl.open(sys.argv[1])
        checkpoint.load("layers.1")
        start = resident()
        for name, tensor in checkpoint.stream(io="direct", staging_bytes=64 << 20):
            pass
        del tensor
        print(peak() - start)
        tensors = checkpoint.load(io="direct", dtype=torch.float16)
        print(peak() - start)
        for name in list(tensors)[:31]:
            del tensors[name]
        print(resident() - start)
        del tensors
        print(resident() - start)
        """,
        path,
    )
    assert streamed <= 64 + 48
    assert 440 <= loaded <= 444 + 256
    assert 240 <= halved <= 246 + 8
    assert dropped <= 8


@pytest.mark.parametrize("io", ["auto", "buffered"])
def test_one_layer_reads_only_its_own_bytes(tmp_path, io):
    tensors = {f"layers.{n}.w": torch.ones(MIB // 4) for n in range(12)}
    checkpoint = wl.open(write_shards(tmp_path, tensors))
    checkpoint.load("layers.0")
    make_cold(checkpoint["layers.1.w"].file)

    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    before = bytes_read()
    checkpoint.load("layers.1", io=io)
    assert MIB <= bytes_read() - before <= 1.05 * MIB


def test_a_load_larger_than_memory_is_refused_before_it_starts(tmp_path):
    checkpoint = wl.open(write_sparse(tmp_path / "m.safetensors", [MIB, *[1 << 36] * 120]))
    with pytest.raises(wl.DeviceError, match=r"needs 8\.2 TB of memory, but only .* is available"):
        checkpoint.load()
    assert checkpoint.load("layers.0")["layers.0.w"].nbytes == MIB


def test_a_tensor_over_4_gib(tmp_path):
    size = (4 << 30) + 2 * MIB
    path = write_sparse(tmp_path / "m.safetensors", [size, 4])
    marks = torch.tensor([1.0, 2.0, 3.0], dtype=torch.bfloat16)
    with path.open("r+b") as file:
        file.seek(-6, os.SEEK_END)
        file.write(marks.view(torch.uint8).numpy())
    for dtype in (torch.bfloat16, torch.float16):
        large, after = wl.load(path, dtype=dtype, io="direct").values()
        assert_same(torch.cat([large[-1:], after]), marks.to(dtype))
        assert large.nbytes == size and not large[:-1:4099].any()
        del large


def test_2000_shards_load_with_256_descriptors(tmp_path):
    write_shards(tmp_path, {f"t{n}": torch.tensor([n]) for n in range(2000)}, 2000)
    sums = measure(
        """
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for io in ("auto", "direct", "mmap"):
            print(sum(wl.load(sys.argv[1], io=io, threads=1000).values()).item())
        """,
        tmp_path,
    )
    assert sums == [sum(range(2000))] * 3


def test_1000_loads_abandoned_streams_and_swaps_leave_nothing_behind(tmp_path):
    write_shards(tmp_path / "base", {f"l{n}.weight": torch.ones(256, 256) for n in range(12)})
    factors = {"l0.lora_A.weight": torch.ones(2, 256), "l0.lora_B.weight": torch.ones(256, 2)}
    keyed = {f"transformer.{name}": tensor for name, tensor in factors.items()}
    write_shards(tmp_path / "lora", keyed, 1)
    growth, mappings, leaked = measure(
        """
        gc.disable()  # nothing may depend on the collector
        model = wl.load(sys.argv[1])
        swapper = wl.LoraSwapper(model)
        swapper.add("a", sys.argv[2])
        def work(rounds):
            for n in range(rounds):
                io = ("auto", "direct", "buffered", "mmap")[n % 4]
                wl.load(sys.argv[1], io=io)
                next(wl.open(sys.argv[1]).stream(io=io, staging_bytes=1 << 20))
                swapper.activate("a" if n % 2 else None)
            return resident(), len(open("/proc/self/maps").readlines()), open_resources()
        before, after = work(100), work(1000)
        print(after[0] - before[0], after[1] - before[1], int(after[2] != before[2]))
        """,
        tmp_path / "base",
        tmp_path / "lora/model-00001-of-00001.safetensors",
    )
    assert growth <= 8 and mappings <= 40 and not leaked


def test_a_short_soak_with_updates_and_deferred_loads():
    assert "rounds" in run_python("from tests import soak; exit(soak.main())", "--seconds", 0)


def test_a_stream_fits_a_limit_on_address_space_and_small_tensors_keep_no_neighbours(tmp_path):
    kept, held = measure(
        """
        checkpoint = wl.open(sys.argv[1])
        checkpoint.load("layers.1")
        start, room = resident(), (counter("VmSize") << 10) + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        loading = checkpoint.stream(io="direct", staging_bytes=64 << 20, threads=2)
        small = [tensor for _, tensor in loading if tensor.nbytes < 4096]
        print(len(small), resident() - start)
        """,
        write_sparse(tmp_path / "m.safetensors", [3072, 3 * MIB] * 300),
    )
    assert kept == 300 and held <= 8
