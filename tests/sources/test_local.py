"""Which differences make an open file count as changed."""

import os
import shutil
import warnings

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, layers, write_file, write_shards

TENSORS = layers(count=8, width=256)
MODES = ["auto", "direct", "buffered", "mmap"]


def until_ctime_moves(path, action):
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:  # some clocks tick slowly
        action()


def chmod(path):
    until_ctime_moves(path, lambda: path.chmod(0o640))


def link(path):
    def relink():
        os.link(path, path.with_suffix(".link"))
        path.with_suffix(".link").unlink()

    until_ctime_moves(path, relink)


def rewrite_and_restore_mtime(path, content):
    status = path.stat()
    until_ctime_moves(path, lambda: path.write_bytes(content))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def renumber(path):
    os.replace(shutil.copy2(path, path.with_suffix(".copy")), path)


@pytest.fixture
def moving_inodes(monkeypatch):
    monkeypatch.setattr("weight_loader.sources.local._keeps_inodes", lambda _: False)


@pytest.mark.parametrize("io", MODES)
@pytest.mark.parametrize("touch", [chmod, link, renumber])
def test_touched_shards_load_with_one_warning(tmp_path, touch, io, request):
    if touch is renumber:
        request.getfixturevalue("moving_inodes")
    checkpoint = wl.open(write_shards(tmp_path, TENSORS))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            for shard in tmp_path.glob("*.safetensors"):
                touch(shard)
            assert_same(checkpoint.load(io=io), TENSORS)
    assert ["was touched" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("touch", [chmod, renumber])
def test_a_file_that_is_touched_in_mid_stream_loads(tmp_path, touch, moving_inodes):
    path, loaded = write_file(tmp_path / "m.safetensors", TENSORS), {}
    with pytest.warns(UserWarning, match="was touched"):
        for name, tensor in wl.open(path).stream(staging_bytes=1 << 18):
            loaded[name] = tensor
            touch(path)
    assert_same(loaded, TENSORS)


def test_a_new_inode_is_an_error_where_inodes_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("weight_loader.sources.local._keeps_inodes", lambda _: True)
    checkpoint = wl.open(path := write_file(tmp_path / "m.safetensors", TENSORS))
    renumber(path)
    with pytest.raises(wl.CheckpointError, match="changed"):
        checkpoint.load()


def test_a_rewrite_that_restores_the_mtime_gives_a_warning_and_the_new_values(tmp_path):
    newer = layers(count=8, width=256, seed=1)
    checkpoint = wl.open(path := write_file(tmp_path / "m.safetensors", TENSORS))
    rewrite_and_restore_mtime(path, write_file(tmp_path / "newer", newer).read_bytes())
    with pytest.warns(UserWarning, match=r"m\.safetensors was touched"):
        assert_same(checkpoint.load(), newer)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt"])
def test_such_a_rewrite_with_another_header_is_an_error_before_any_write(tmp_path, name):
    path, model = tmp_path / name, layers(count=8, width=256, seed=2)
    torch.save(TENSORS, path) if name == "m.pt" else write_file(path, TENSORS)
    checkpoint = wl.open(path)
    rewrite_and_restore_mtime(path, path.read_bytes().replace(b"layers.1.", b"layers.9."))
    with pytest.raises(wl.CheckpointError, match="changed"):
        checkpoint.load_into(model)
    assert_same(model, layers(count=8, width=256, seed=2))


def test_a_swapper_never_restores_its_base_from_such_a_rewrite(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False))
    base = write_file(tmp_path / "base.safetensors", model.state_dict())
    factors = {"0.lora_A.weight": torch.ones(2, 8), "0.lora_B.weight": torch.ones(8, 2)}
    swapper = wl.LoraSwapper(model, base, "disk")
    swapper.add("a", write_file(tmp_path / "a.safetensors", factors))
    swapper.activate("a")
    active = model[0].weight.clone()
    rewrite_and_restore_mtime(base, base.read_bytes()[:-4] + bytes(4))
    with pytest.raises(wl.CheckpointError, match="Put the original file back"):
        swapper.activate(None)
    assert torch.equal(model[0].weight, active)
