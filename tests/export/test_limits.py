"""Whatever is written can be read. The limits are lowered, for writer and reader, to be quick."""

import sys

import pytest
import torch

import weight_loader as wl
from tests.export.outputs import read_folder
from tests.support import assert_same


def lower(monkeypatch, limit, value):
    for name, module in list(sys.modules.items()):
        if name.startswith("weight_loader.") and limit in vars(module):
            monkeypatch.setattr(module, limit, value)


def many(count):
    return {f"layers/{n:05}/vars/0": torch.tensor([n]) for n in range(count)}


def test_a_header_over_the_limit_is_split_and_its_index_still_fits(tmp_path, monkeypatch):
    tensors = many(1000)
    lower(monkeypatch, "MOST_HEADER_BYTES", 58_000)  # 57 bytes a tensor in a compact index
    for _ in range(2):
        wl.save(tensors, tmp_path / "saved", overwrite=True)
    wl.convert(tmp_path / "saved", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 2
    assert_same(read_folder(tmp_path / "out"), tensors)
    assert_same(wl.load(tmp_path / "out"), tensors)


@pytest.mark.parametrize(
    ("tensors", "dest", "metadata", "message"),
    [
        (many(1100), "out", None, "index of 1,100 tensors"),
        (many(1000), "out.safetensors", None, "write a folder"),
        (many(2), "out", {"note": "x" * 60_000}, "less metadata"),
        ({"a": torch.ones([1] * 65)}, "out", None, "64 dimensions"),
        (many(400), "out.weights.h5", None, "groups and datasets"),
        ({"a/" * 100 + "vars/0": torch.ones(1)}, "out.weights.h5", None, "100 levels"),
    ],
)
def test_what_could_not_be_read_is_not_written(
    tmp_path, monkeypatch, tensors, dest, metadata, message
):
    if dest.endswith(".h5"):
        pytest.importorskip("h5py")
    lower(monkeypatch, "MOST_HEADER_BYTES", 58_000)
    lower(monkeypatch, "MOST_TENSORS", 1000)
    with pytest.raises(wl.CheckpointError, match=message):
        wl.save(tensors, tmp_path / dest, metadata)
    assert not list(tmp_path.iterdir())
