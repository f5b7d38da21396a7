import argparse
import json
import zipfile
import zlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weight_loader as wl
from tests.formats.oracle import CountedFile, decoded, flip, rezip, verify
from tests.support import SMOL, assert_same, layers, randn, random_bits
from weight_loader.formats import read_file
from weight_loader.sources import LocalFile


def save(path, value, kind="zip", **options):
    torch.save(value, path, _use_new_zipfile_serialization=kind != "legacy", **options)
    method = {"rezipped": zipfile.ZIP_STORED, "deflated": zipfile.ZIP_DEFLATED}.get(kind)
    return path if method is None else rezip(path, path, method)


def views():
    base, waves = randn(6, 8, 10), torch.complex(randn(4, 3), randn(4, 3, seed=1))
    return {
        "whole": base,
        "tied": base,
        "rows": base[2:4],
        "columns": base[:, :, 3:7],
        "stepped": base[::2, 1::3, ::4],
        "permuted": base.permute(2, 0, 1),
        "scalar": base[1, 2, 3],
        "empty": base[:0],
        "expanded": base[0, 0].expand(5, 10),
        "windows": base.view(-1).unfold(0, 7, 3),
        "conjugate": waves.conj(),
        "negative": waves.clone()._neg_view(),
        "parameter": torch.nn.Parameter(randn(3, 2).t()),
    }


def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))


KINDS = ["zip", "legacy", "rezipped", "deflated"]


def flattened(value, path=()):
    if isinstance(value, torch.Tensor):
        return {".".join(path).removeprefix("model_state_dict.") or "tensor": value}
    items = value.items() if isinstance(value, dict) else ()
    return {k: t for key, item in items for k, t in flattened(item, (*path, str(key))).items()}


def test_other_peoples_files_equal_torch_load(samples):
    paths = [*samples.glob("torch/*"), *samples.glob("lora/*/adapter_model.bin")]
    assert len(paths) >= 11
    for path in paths:
        assert_same(wl.load(path), flattened(torch.load(path, "cpu", weights_only=True)))
        assert not decoded(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("io", ["auto", "direct", "mmap"])
def test_views_load_as_dense_tensors_of_their_own(tmp_path, kind, io):
    loaded = wl.load(save(tmp_path / "m.pt", views(), kind), io=io)
    assert_same(loaded, views())
    assert all(tensor.is_contiguous() and not tensor.is_conj() for tensor in loaded.values())
    loaded["whole"].zero_()
    assert_same(loaded["tied"], views()["tied"])


@pytest.mark.parametrize("kind", ["zip", "deflated"])
def test_views_take_slices_and_casts(tmp_path, kind, device):
    wanted = {name: t for name, t in views().items() if t.ndim > 1 and not t.is_complex()}
    part = (slice(1, None), slice(None, None, 2))
    path = save(tmp_path / "m.pt", wanted, kind)
    loaded = wl.load(path, slices=lambda info: part, dtype=torch.bfloat16, device=device)
    assert_same(loaded, {name: tensor[part].bfloat16() for name, tensor in wanted.items()})


@pytest.mark.parametrize("kind", ["zip", "legacy"])
def test_every_dtype_keeps_its_bits(tmp_path, kind):
    names = """float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64
        bool complex64 complex128 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"""
    tensors = {name: random_bits((3, 4), getattr(torch, name)) for name in names.split()}
    assert_same(wl.load(save(tmp_path / "m.pt", tensors, kind)), tensors)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_each_pickle_protocol_is_read(tmp_path, kind, protocol):
    saved = {"state_dict": OrderedDict(layers()), "other": [b"x", {1, 2}, 2**70, 0.5, None, "é"]}
    assert_same(wl.load(save(tmp_path / "m.pt", saved, kind, pickle_protocol=protocol)), layers())


def test_a_long_legacy_pickle_is_read(tmp_path):
    saved = {"note": "é" * 400_000, "w": randn(3)}
    assert_same(wl.load(save(tmp_path / "m.pt", saved, "legacy")), {"w": randn(3)})


def test_a_big_endian_file_equals_torch_load(tmp_path):
    def as_big(members):
        return members | {"m/byteorder": b"big"}

    tensors = {"f": randn(3, 4).t(), "i": torch.arange(5), "c": torch.complex(randn(2), randn(2))}
    path = rezip(save(tmp_path / "m.pt", tensors), tmp_path / "big.pt", edit=as_big)
    assert_same(wl.load(path), torch.load(path, weights_only=True))
    assert wl.load(path)["i"][1] == 1 << 56


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model", "module"])
def test_a_wrapped_state_dict_fills_a_model(tmp_path, key):
    source, target = model(), model()
    saved = {"epoch": 3, key: source.state_dict(), "args": argparse.Namespace(rate=0.1)}
    wl.open(save(tmp_path / "m.ckpt", saved)).load_into(target)
    assert_same(target.state_dict(), source.state_dict())


def test_tensors_beside_the_state_dict_are_listed_but_need_no_place_in_the_model(tmp_path):
    source, target = model(), model()
    saved = {"model": source.state_dict(), "optimizer": {"state": {0: [randn(2)]}}}
    checkpoint = wl.open(save(tmp_path / "m.pt", saved))
    assert_same(checkpoint.load("optimizer"), {"optimizer.state.0.0": randn(2)})
    assert checkpoint.load_into(target).unexpected == ["optimizer.state.0.0"]
    assert_same(target.state_dict(), source.state_dict())


def test_names_keep_their_wrapper_if_they_would_clash_without_it(tmp_path):
    a, b = randn(2), randn(3)
    path = save(tmp_path / "m.pt", {"state_dict": {"step": a}, "step": b})
    assert_same(wl.load(path), {"state_dict.step": a, "step": b})
    with pytest.raises(wl.CheckpointError, match=r"both be named 'a\.b'"):
        wl.open(save(tmp_path / "m.pt", {"a": {"b": a}, "a.b": b}))


def test_a_whole_saved_module_has_the_names_of_its_state_dict(tmp_path):
    source = model()
    source.add_module("again", source[0])
    source.register_buffer("cache", randn(2), persistent=False)
    source.plain = randn(2)
    path = save(tmp_path / "m.pt", {"model": source, "epoch": 1})
    assert_same(wl.load(path), source.state_dict() | {"cache": randn(2), "plain": randn(2)})
    assert wl.open(path)._catalog.files[0].beside == {"cache", "plain"}


def test_tensors_in_unknown_objects_and_attributes_are_not_lost(tmp_path):
    weight = torch.nn.Parameter(randn(2))
    weight.scale = randn(1)
    holder = argparse.Namespace(mean=randn(3), buffer=torch.nn.Buffer(randn(4)))
    holder.itself = holder
    loaded = wl.load(save(tmp_path / "m.pt", {"w": weight, "x": holder}))
    assert_same(
        loaded, {"w": weight, "w.scale": randn(1), "x.mean": randn(3), "x.buffer": randn(4)}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(3).to_sparse(), "is sparse"),
        (lambda: torch.quantize_per_tensor(randn(3), 0.1, 0, torch.qint8), "dequantize"),
        (lambda: torch.empty(3, device="meta"), "meta device"),
        (lambda: torch.nested.nested_tensor([randn(2), randn(3)]), "_rebuild_nested_tensor"),
    ],
)
def test_a_tensor_that_cannot_be_represented_is_listed_and_refused(tmp_path, make, cause):
    checkpoint = wl.open(save(tmp_path / "m.pt", {"w": randn(2), "odd": make()}))
    with pytest.raises(wl.CheckpointError, match=rf"'odd' in .*m\.pt.*{cause}"):
        checkpoint.load()
    assert_same(checkpoint.load(names=lambda info: info.dtype is not None), {"w": randn(2)})


def test_a_file_with_no_tensors_is_an_error(tmp_path):
    with pytest.raises(wl.CheckpointError, match="holds no tensors"):
        wl.open(save(tmp_path / "training_args.bin", argparse.Namespace(rate=0.1)))
    assert wl.load(save(tmp_path / "m.pt", {})) == {}


def write_bin_shards(folder, tensors, count):
    weight_map = {
        name: f"pytorch_model-{number * count // len(tensors) + 1:05}-of-{count:05}.bin"
        for number, name in enumerate(tensors)
    }
    for shard in set(weight_map.values()):
        save(folder / shard, {n: t for n, t in tensors.items() if weight_map[n] == shard})
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_shards_load_without_what_training_left_beside_them(tmp_path):
    save(tmp_path / "optimizer.pt", {"state": randn(2)})
    save(tmp_path / "training_args.bin", argparse.Namespace())
    assert_same(wl.load(write_bin_shards(tmp_path, layers(), 3)), layers())


@pytest.mark.hub
def test_a_real_model_saved_as_shards_is_bit_equal(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = {
        n: t.clone() for n, t in load_file(hf_hub_download(SMOL, "model.safetensors")).items()
    }
    assert_same(wl.load(write_bin_shards(tmp_path, tensors, 3)), tensors)
    for shard in tmp_path.glob("*.bin"):
        shard.unlink()


def test_model_parallel_parts_are_not_merged(tmp_path):
    for part in range(2):
        save(tmp_path / f"consolidated.{part:02}.pth", layers(seed=part))
    with pytest.raises(wl.CheckpointError, match=r"model-parallel parts.*CkptDatabase"):
        wl.open(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "legacy"])
@pytest.mark.parametrize("name", ["best.pth.tar", "checkpoint"])
def test_an_unknown_suffix_is_told_by_content(tmp_path, kind, name):
    assert_same(wl.load(save(tmp_path / name, layers(), kind)), layers())


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path, kind):
    path = save(tmp_path / "m.bin", layers(1, 4), kind)
    content = path.read_bytes()
    for size in [*range(0, len(content), 37), len(content) - 1]:
        path.write_bytes(content[:size])
        with pytest.raises(wl.CheckpointError, match=r"m\.bin"):
            wl.open(path)


def test_verify_finds_a_flipped_bit(tmp_path):
    path = save(tmp_path / "m.pt", {"w": randn(100)})
    verify(path)
    flip(path, path.read_bytes().index(randn(100).numpy().tobytes()) + 5)
    with pytest.raises(wl.CheckpointError, match="CRC"):
        verify(path)


def test_a_corrupt_deflated_member_is_refused_as_it_loads(tmp_path):
    path = save(tmp_path / "m.pt", {"w": randn(5000)}, "deflated")
    flip(path, wl.open(path)["w"]._offset + 9000)
    with pytest.raises(wl.CheckpointError, match=r"m\.pt is corrupt"):
        wl.load(path)


def test_a_shared_deflated_storage_is_inflated_once(tmp_path, monkeypatch):
    rows = dict(enumerate((torch.arange(2_500_000, dtype=torch.int32) // 7).view(500, -1)))
    checkpoint = wl.open(save(tmp_path / "m.pt", rows, "deflated"))
    inflated, crc32 = [], zlib.crc32
    monkeypatch.setattr(
        zipfile, "crc32", lambda data, crc=0: inflated.append(len(data)) or crc32(data, crc)
    )
    assert_same(checkpoint.load(), {str(key): row for key, row in rows.items()})
    assert sum(inflated) == 10_000_000
    for key in (*range(499, 0, -50), *range(0, 500, 50)) * 5:
        assert_same(checkpoint.load(str(key))[str(key)], rows[key])
    assert sum(inflated) < 80_000_000  # starting over at each step back would take far more

    checkpoint = wl.open(tmp_path / "m.pt")
    with ThreadPoolExecutor(4) as pool:
        for key, loaded in pool.map(lambda k: (k, checkpoint.load(str(k))), (499, 0, 209, 419)):
            assert_same(loaded[str(key)], rows[key])


@pytest.mark.parametrize("kind", ["zip", "legacy", "deflated"])
def test_the_columns_of_one_matrix_cost_one_read_of_it(tmp_path, monkeypatch, kind):
    matrix = randn(64, 600)
    columns = {str(n): matrix[:, n] for n in range(600)}
    path = save(tmp_path / "m.pt", columns | {"row": matrix[1]}, kind)
    checkpoint, sizes, read_into = wl.open(path), [], LocalFile.read_into
    monkeypatch.setattr(
        LocalFile, "read_into", lambda *call: sizes.append(call[2].nbytes) or read_into(*call)
    )
    assert checkpoint.plan().read_bytes < 2 * matrix.nbytes
    assert_same(checkpoint.load(), columns | {"row": matrix[1]})
    assert 0 < sum(sizes) < 2 * matrix.nbytes
    assert_same(checkpoint.load("7", slices={"7": slice(3, 9)}), {"7": matrix[3:9, 7]})


def test_inflation_and_expansion_past_the_limit_are_refused(tmp_path):
    with pytest.raises(wl.CheckpointError, match=r"'w' would inflate to 4\.0 TB, over the limit"):
        wl.open(save(tmp_path / "m.pt", {"w": torch.zeros(1).expand(10**6, 10**6)}))
    path = save(tmp_path / "m.pt", {"w": torch.zeros(1)})
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m/data/1", bytes(80_000_000))
    with pytest.raises(wl.CheckpointError, match=r"members would inflate to 80\.0 MB"):
        wl.open(path)


@pytest.mark.parametrize("kind", KINDS)
def test_opening_a_remote_file_takes_few_small_reads(tmp_path, kind):
    tensors = layers(100, 8) | {"large": randn(1000, 1000)}
    file = CountedFile(save(tmp_path / "m.pt", tensors, kind).read_bytes())
    assert {info.name for info in read_file(file, "m.pt").tensors} == set(tensors)
    assert len(file.reads) < 15
    assert sum(file.reads) < file.size / 8


def test_a_flag_that_torch_never_writes_and_would_misread_is_refused(tmp_path):
    torch.save({"c": torch.ones(2, dtype=torch.complex64).conj()}, tmp_path / "m.pt")

    def unset(members):
        head, conj, tail = members["m/data.pkl"].partition(b"conj")
        return members | {"m/data.pkl": head + conj + tail.replace(b"\x88", b"\x89", 1)}

    with pytest.raises(wl.CheckpointError, match="'c'"):
        wl.open(rezip(tmp_path / "m.pt", tmp_path / "edited.pt", edit=unset))


def test_a_saved_dtensor_loads_only_if_it_is_whole(tmp_path):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, local = init_device_mesh("cpu", (1, 2)), randn(4, 3)
        whole = DTensor.from_local(local, mesh, [Shard(0), Replicate()])
        torch.save({"a": whole, "b": torch.nn.Parameter(whole)}, tmp_path / "whole.pt")
        for name, placement in (("part", Shard(1)), ("term", Partial())):
            tensor = DTensor.from_local(local, mesh, [Replicate(), placement])
            torch.save({"a": tensor}, tmp_path / f"{name}.pt")
    finally:
        torch.distributed.destroy_process_group()
    assert_same(wl.load(tmp_path / "whole.pt"), {"a": local, "b": local})
    for name in ("part", "term"):
        with pytest.raises(wl.CheckpointError, match=r"'a'.*one rank's part of a DTensor"):
            wl.load(tmp_path / f"{name}.pt")
