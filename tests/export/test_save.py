import json

import pytest
import torch
from safetensors.torch import load_file

import weight_loader as wl
from tests.export.outputs import header_and_data, metadata_of, read_folder
from tests.support import assert_same, layers, randn, random_bits, write_file
from weight_loader.dtypes import BY_TORCH
from weight_loader.export.hashes import check_hash


def test_every_dtype_is_read_back_by_safetensors_and_is_aligned(tmp_path):
    tensors = {str(d): random_bits((3, 5), d, n) for n, d in enumerate(reversed(BY_TORCH))}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 4), "naïve ☃": randn(1, 1)}
    wl.save(tensors, path := tmp_path / "a.safetensors", {"note": "é"})
    assert_same(load_file(path), tensors)
    header, data = header_and_data(path)
    assert (path.stat().st_size - len(data)) % 4096 == 0
    assert all(header[n]["data_offsets"][0] % t.itemsize == 0 for n, t in tensors.items())
    assert metadata_of(path).items() >= {"format": "pt", "note": "é"}.items()


def test_tied_names_and_views_are_all_written(tmp_path, device):
    base = randn(6, 4).to(device)
    tensors = {"a": base, "tied": base, "turned": base.T, "step": base[::2, 1]}
    tensors |= {"wide": base[:1].expand(3, 4), "trained": torch.nn.Parameter(base)}
    if device.type == "cpu":
        tensors["conjugate"] = torch.view_as_complex(randn(3, 2)).conj()
    wl.save(tensors, tmp_path / "out")
    assert_same(read_folder(tmp_path / "out"), tensors)


@pytest.mark.parametrize("size", [3000, "3kB", "2.93 KiB"])
def test_shards_keep_to_their_size_and_the_index_names_them(tmp_path, size):
    tensors = layers()
    wl.save(tensors, out := tmp_path / "new" / "out", max_shard_size=size)
    assert_same(read_folder(out), tensors)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    assert sorted(index["weight_map"]) == sorted(tensors)
    for name, shard in index["weight_map"].items():
        own = load_file(out / shard)
        assert name in own
        assert len(own) == 1 or sum(t.nbytes for t in own.values()) <= 3000


def test_large_tensors_are_hashed_in_order(tmp_path):
    tensors = {"a": randn(1 << 19), "b": randn(3), "c": randn(1 << 19, seed=1)}
    wl.save(tensors, tmp_path / "out", {"modelspec.hash_sha256": "0xstale"})
    assert_same(read_folder(tmp_path / "out"), tensors)


def test_the_hash_check_finds_one_flipped_bit(tmp_path):
    def check(path):
        return check_hash(wl.open(path)._catalog.files[0])

    assert check(write_file(tmp_path / "plain.safetensors", layers())) is False
    wl.save(layers(), path := tmp_path / "a.safetensors")
    assert check(path) is True
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    with pytest.raises(wl.CheckpointError, match=r"a\.safetensors states the hash"):
        check(path)


@pytest.mark.parametrize(
    ("tensors", "arguments", "error", "message"),
    [
        (torch.nn.Linear(1, 1), {}, TypeError, "state_dict"),
        ({"a": [1]}, {}, TypeError, "not a tensor"),
        ({1: randn(1)}, {}, TypeError, "must be a str"),
        ({"a": torch.empty(1, device="meta")}, {}, ValueError, "meta"),
        ({"a": randn(2).to_sparse()}, {}, ValueError, "to_dense"),
        ({"__metadata__": randn(1)}, {}, ValueError, "reserves"),
        ({"\ud800": randn(1)}, {}, ValueError, "Unicode"),
        ({"a": randn(1, dtype=torch.complex128)}, {}, wl.CheckpointError, "complex128"),
        ({"a": randn(1)}, {"metadata": {"step": 1}}, TypeError, "str to str"),
        ({"a": randn(1)}, {"max_shard_size": "big"}, ValueError, "5GB"),
        ({"a": randn(1)}, {"max_shard_size": 0}, ValueError, "5GB"),
        ({"a": randn(1)}, {"overwrite": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, tensors, arguments, error, message):
    with pytest.raises(error, match=message):
        wl.save(tensors, tmp_path / "deep" / "out", **arguments)
    assert not list(tmp_path.iterdir())


def test_a_parameter_whose_memory_fsdp_has_freed_is_refused(tmp_path):
    (freed := randn(4)).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="gather it first"):
        wl.save({"a": freed}, tmp_path / "out")


def test_a_format_that_is_not_written_is_not_taken_for_a_folder(tmp_path):
    with pytest.raises(ValueError, match="not written"):
        wl.save(layers(), tmp_path / "model.pt")
