import json
import os
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weight_loader as wl
from tests.support import assert_same, layers, open_resources, random_bits, write_file, write_raw

IO_MODES = ["auto", "direct", "buffered", "mmap"]
BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64, "BOOL": 8, "BF16": 16}
BITS |= {f"F8_{kind}": 8 for kind in ("E5M2", "E4M3", "E8M0", "E4M3FNUZ", "E5M2FNUZ")}
BITS |= {
    f"{kind}{bits}": bits for kind in "IUF" for bits in (8, 16, 32, 64) if (kind, bits) != ("F", 8)
}


def entry(begin=0, end=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


@pytest.mark.parametrize("io", IO_MODES)
def test_every_dtype_loads_as_safetensors_loads_it(tmp_path, device, io):
    assert len(BITS) == 22
    header, size = {}, 0
    for dtype, bits in BITS.items():
        if not dtype.startswith("F6"):
            header[dtype] = entry(size, size := size + 3 * bits, (3, 8), dtype)
    header |= {
        "empty": entry(size, size, (0, 4)),
        "also empty": entry(size, size, (2, 0), "F8_E5M2"),
    }
    header["scalar"] = entry(size, size + 4, ())
    data = bytes(random_bits((size + 4,), torch.uint8).tolist())
    path = write_raw(tmp_path / "m.safetensors", header, data)
    loaded = wl.load(path, io=io, device=device)
    assert_same(loaded, load_file(path))
    for name, info in wl.open(path).items():
        tensor = loaded[name]
        assert (info.dtype, info.shape, info.nbytes) == (tensor.dtype, tensor.shape, tensor.nbytes)


def test_six_bit_floats_are_listed_but_not_loaded(tmp_path):
    header = {"six": entry(0, 3, (4,), "F6_E2M3"), "w": entry(3, 11)}
    checkpoint = wl.open(write_raw(tmp_path / "m.safetensors", header, bytes(11)))
    assert checkpoint["six"].nbytes == 3
    assert_same(checkpoint.load("w"), {"w": torch.zeros(2)})
    with pytest.raises(wl.CheckpointError, match=r"'six'.*6-bit"):
        checkpoint.load()


@pytest.mark.parametrize("io", IO_MODES)
def test_other_writers_files_load(samples, io):
    paths = sorted((samples / "safetensors").rglob("*.safetensors"))
    assert len(paths) >= 5
    for path in paths:
        assert_same(wl.load(path, io=io), load_file(path))


def test_the_header_is_read_as_json_in_any_layout(tmp_path):
    header = {
        'q"\\\n/é😀': {
            "extra": [{"a": [1.5e3, None, True]}],
            **dict(reversed(entry(8, 16).items())),
        },
        "__metadata__": {"note": 'a "quoted"\n\u4e16', "": ""},
        "": entry(),
    }
    for layout in ({"indent": 2}, {"ensure_ascii": False}):
        path = write_raw(
            tmp_path / "m.safetensors", json.dumps(header, **layout).encode(), bytes(16)
        )
        with safe_open(path, "pt") as reference:
            assert list(wl.open(path)) == reference.offset_keys()
            assert wl.open(path).metadata == reference.metadata()


GOOD = json.dumps(entry()).encode()
BAD_HEADERS = {
    "overlaps": ({"a": entry(), "b": entry(4, 12)}, 12),
    "out of .* range": ({"a": entry(), "b": entry(800, 808)}, 16),
    "gap": ({"a": entry(), "b": entry(12, 20)}, 20),
    "follow its last": ({"a": entry()}, 9),
    "cut short": ({"a": entry()}, 7),
    "'a' need 12 bytes": ({"a": entry(shape=(3,))}, 8),
    "offsets are 8 to 0": ({"a": entry(8, 0)}, 8),
    "duplicate entry for 'a'": (b'{"a":%s,"\\u0061":%s}' % (GOOD, GOOD), 8),
    "repeats a field": (b'{"a":{"dtype":"I32",%s}' % GOOD[1:], 8),
    "unknown dtype 'F33'": ({"a": entry(dtype="F33")}, 8),
    "shape of 'a' holds something other": ({"a": entry(shape=(-2,))}, 8),
    "whole numbers": ({"a": entry(shape=(2.0,))}, 8),
    "too large": ({"a": entry(end=2**64 + 8)}, 8),
    "impossibly large": ({"a": entry(0, 0, (2**40, 2**40, 0))}, 0),
    "limit of 64 dimensions, at 'a'": ({"a": entry(0, 4, (1,) * 65)}, 4),
    "splits a byte": ({"a": entry(0, 3, (2, 3), "F4")}, 3),
    "needs a dtype": ({"a": {"shape": [2], "data_offsets": [0, 8]}}, 8),
    "not an object": ({"a": [1]}, 0),
    "metadata value of 'n'": ({"__metadata__": {"n": 1}}, 0),
    "limit of 32 levels of nesting": (b'{"a":{"x":' + b"[" * 100_000, 0),
    "expected '{'": (b"[" * 100_000, 0),
    "UTF-8": (b'{"\xff":%s}' % GOOD, 8),
    "bad escape": (b'{"\\ud800":%s}' % GOOD, 8),
    "no end": (b'{"a\\', 0),
    "more text": (b"{}{}", 0),
    "header is not valid": (b"", 0),
}
BAD_FILES = {
    "is empty": b"",
    "only 3 bytes": b"abc",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "HTML": b"\n<!DOCTYPE html><html>401</html>",
    "limit of 100 MB": struct.pack("<Q", 100_000_001) + b"{}",
    "cut short": struct.pack("<Q", 500) + b"{",
}


@pytest.mark.parametrize("cause", BAD_HEADERS)
def test_a_bad_header_is_refused_with_its_cause(tmp_path, cause):
    header, size = BAD_HEADERS[cause]
    path = write_raw(tmp_path / "bad.safetensors", header, bytes(size))
    before = open_resources()
    with pytest.raises(wl.CheckpointError, match=rf"bad\.safetensors.*{cause}") as kept:
        wl.open(path)
    assert kept.value and open_resources() == before


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_failed_download_is_recognised(tmp_path, cause):
    (tmp_path / "model.safetensors").write_bytes(BAD_FILES[cause])
    with pytest.raises(wl.CheckpointError, match=rf"model\.safetensors.*{cause}"):
        wl.open(tmp_path)


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(wl.CheckpointError, match="not a regular file"):
        wl.open(tmp_path)


def truncate(path):
    os.truncate(path, 100)


def replace(path):
    write_file(path.with_suffix(".new"), layers(seed=1)).replace(path)


@pytest.mark.parametrize("io", IO_MODES)
@pytest.mark.parametrize("change", [truncate, replace, os.unlink])
def test_a_file_that_changed_after_open_is_refused_before_any_write(tmp_path, change, io):
    path = write_file(tmp_path / "m.safetensors", layers())
    checkpoint, model = wl.open(path), layers(seed=2)
    loaded = checkpoint.load()
    change(path)
    for read in (checkpoint.load, lambda io: checkpoint.load_into(model, io=io)):
        with pytest.raises(wl.CheckpointError, match=r"m\.safetensors changed"):
            read(io=io)
    assert_same(model, layers(seed=2))
    assert_same(loaded, layers())


@pytest.mark.parametrize(("zipped", "kind"), [(True, "a zip archive"), (False, "legacy format")])
def test_a_pytorch_file_under_this_suffix_is_called_what_it_is(tmp_path, zipped, kind):
    torch.save(layers(), path := tmp_path / "m.safetensors", _use_new_zipfile_serialization=zipped)
    with pytest.raises(wl.CheckpointError, match=kind):
        wl.open(path)


@pytest.mark.parametrize("name", ["m.gguf", "m.safetensors", "m.bin"])
def test_a_gguf_file_is_called_what_it_is(tmp_path, name):
    (tmp_path / name).write_bytes(b"GGUF\3" + bytes(99))
    with pytest.raises(wl.CheckpointError, match="is a GGUF file"):
        wl.open(tmp_path / name)


def test_a_mistyped_path_is_not_taken_for_a_lost_download(tmp_path):
    with pytest.raises(wl.CheckpointError, match=r"modle\S* does not exist. Check the path"):
        wl.open(tmp_path / "modle.safetensors")


def test_the_limit_on_nesting_is_the_documented_one(tmp_path):
    def nested(levels):
        extra = json.loads("[" * (levels - 2) + "1" + "]" * (levels - 2))
        entry = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1], "extra": extra}
        return write_raw(tmp_path / "m.safetensors", {"w": entry}, b"\7")

    assert wl.load(nested(32))["w"].tolist() == [7]
    with pytest.raises(wl.CheckpointError, match="over the limit of 32 levels"):
        wl.open(nested(33))


def test_a_tensor_that_zero3_left_empty_is_refused_with_that_cause(tmp_path):
    model, empty = torch.nn.Linear(2, 2, bias=False), torch.empty(0)
    checkpoint = wl.open(write_file(tmp_path / "m.safetensors", {"weight": empty}))
    assert_same(checkpoint.load(), {"weight": empty})
    with pytest.raises(wl.MismatchError, match=r"'weight'.*ZeRO-3"):
        checkpoint.load_into(model)
    factors = {"fc.lora_A.weight": empty, "fc.lora_B.weight": torch.ones(2, 1)}
    with pytest.raises(wl.AdapterError, match=r"lora_A.*ZeRO-3"):
        wl.open_adapter(write_file(tmp_path / "a.safetensors", factors))
