"""safetensors headers, and indexes. Whatever loads must equal what the reference gives."""

import json
import struct

import torch
from safetensors.torch import load_file, save

from tests.fuzz.engine import Target, load_all
from tests.support import assert_same, layers, write_raw, write_shards

_TENSORS = layers(1, 2) | {
    "é\n": torch.arange(3),
    "empty": torch.ones(0, 2),
    "scalar": torch.tensor(True),
}
_FILE = save(_TENSORS, {"format": "pt"})
_END = 8 + struct.unpack("<Q", _FILE[:8])[0]
_INDEX = "model.safetensors.index.json"


def _run_file(data, folder):
    (path := folder / "input.safetensors").write_bytes(data)
    assert_same(load_all(path), load_file(path))


def _headers(_):
    return [_FILE[8:_END], json.dumps(json.loads(_FILE[8:_END]), indent=1).encode()]


def _run_header(header, folder):
    _run_file(write_raw(folder / "input.safetensors", header, _FILE[_END:]).read_bytes(), folder)


def _indexes(folder):
    index = json.loads((write_shards(folder, layers(1, 2)) / _INDEX).read_text())
    text = json.dumps({"metadata": {"total_size": 1, "note": "x" * 200}} | index, indent=2)
    return [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]


def _run_index(data, folder):
    (folder / _INDEX).write_bytes(data)
    loaded = load_all(folder)
    shard_of = json.loads(data)["weight_map"]
    held = {n: t for shard in set(shard_of.values()) for n, t in load_file(folder / shard).items()}
    assert_same(loaded, {name: held[name] for name in shard_of if name in held})


TARGETS = [
    Target("safetensors", lambda _: [_FILE], _run_file),
    Target("safetensors-header", _headers, _run_header),
    Target("index", _indexes, _run_index),
]
