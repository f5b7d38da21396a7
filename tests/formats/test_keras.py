import base64
import io
import json
import os
import shutil
import sys
import zipfile
from functools import cache

import numpy as np
import pytest
import torch

import weight_loader as wl
from tests.formats import oracle
from tests.formats.oracle import CountedFile, decoded, expected, flip, rezip, verify
from tests.support import assert_same, open_resources, randn
from weight_loader.formats import hdf5, read_file

h5py = pytest.importorskip("h5py")

WEIGHTS = {"layers/dense/vars/0": randn(30, 20), "layers/dense/vars/1": randn(20)}


@pytest.fixture
def written(tmp_path_factory):
    return oracle.written(tmp_path_factory)


def write_h5(path, tensors=WEIGHTS, **options):
    with h5py.File(path, "w") as file:
        for name, tensor in tensors.items():
            file.create_dataset(name, data=tensor.numpy(), **options)
    return path


def write_archive(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in ({"config.json": "{}"} | members).items():
            archive.writestr(name, content)
    return path


def npz(**arrays):
    np.savez(content := io.BytesIO(), **arrays)
    return {"model.weights.npz": content.getvalue()}


@pytest.mark.parametrize(
    "case",
    [
        *(
            f"{d}.{end}"
            for d in ("float32", "float16", "bfloat16")
            for end in ("keras", "weights.h5")
        ),
        *("npz_float32.keras", "npz_bfloat16.keras", "sharded", "unzipped", "legacy.h5"),
    ],
)
def test_what_keras_writes_equals_what_it_reads_and_is_read_natively(written, case):
    assert_same(wl.load(written / case), expected(written, case))
    assert not decoded(written / case)


def test_other_peoples_files_equal_keras(written, samples):
    paths = list(samples.glob("keras/*"))
    assert len(paths) >= 4
    for path in paths:
        assert_same(wl.load(path), expected(written, path.name))
        assert not decoded(path)


@pytest.mark.parametrize("case", ["bfloat16.keras", "npz_float32.keras"])
def test_a_deflated_archive_loads(written, tmp_path, case):
    path = rezip(written / case, tmp_path / "m.keras", zipfile.ZIP_DEFLATED)
    assert_same(wl.load(path), expected(written, case))


def test_config_metadata_and_assets_can_be_read(written):
    metadata = wl.open(written / "assets.keras").metadata
    assert json.loads(metadata["config.json"])["class_name"] == "Sequential"
    assert json.loads(metadata["metadata.json"])["keras_version"].startswith("3.")
    assert metadata["assets/layers/labelled/labels.txt"] == "café\nthé\n"
    table = metadata["base64:assets/layers/labelled/table.bin"]
    assert base64.b64decode(table) == bytes(range(256))
    legacy = wl.open(written / "legacy.h5").metadata
    assert json.loads(legacy["model_config"])["class_name"] == "Sequential"


def test_rename_and_skip_mismatch_fill_a_torch_model_and_report_the_rest(written):
    model = torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(40), "last": torch.nn.LayerNorm(5)})
    names = {
        "layers/batch_normalization/vars/0": "norm.weight",
        "layers/batch_normalization/vars/1": "norm.bias",
        "layers/dense_1/vars/1": "last.bias",
    }
    checkpoint = wl.open(written / "compiled.keras")
    report = checkpoint.load_into(model, rename=names.get, strict=False, skip_mismatch=True)
    assert (report.mismatched, report.missing) == (["last.bias"], ["last.weight"])
    values = expected(written, "float32.keras")
    assert_same(model["norm"].bias, values["layers/batch_normalization/vars/1"])
    assert "optimizer/vars/0" in checkpoint._catalog.files[0].beside


def test_shards_that_do_not_match_their_index_are_refused(written, tmp_path):
    folder = shutil.copytree(written / "sharded", tmp_path / "m")
    assert_same(wl.load(folder / "model.weights.json"), expected(written, "sharded"))
    write_h5(folder / "model_00001.weights.h5", {"other/vars/0": randn(2)})
    with pytest.raises(wl.CheckpointError, match=r"model_00001\.weights\.h5, which lacks it"):
        wl.open(folder)
    (folder / "model_00001.weights.h5").unlink()
    with pytest.raises(wl.CheckpointError, match=r"model_00001\.weights\.h5 is missing"):
        wl.open(folder)
    (folder / "model.weights.json").write_text('{"weight_map": {"/vars": ["../m.weights.h5"]}}')
    with pytest.raises(wl.CheckpointError, match="outside its folder"):
        wl.open(folder)
    (folder / "model.weights.json").unlink()
    with pytest.raises(wl.CheckpointError, match=r"fetch their \.weights\.json"):
        wl.open(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": True},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"dtype": ">f4"},
        {"dtype": ">f4", "chunks": True},
    ],
)
def test_chunked_compressed_and_big_endian_data_is_decoded(tmp_path, options):
    path = write_h5(tmp_path / "m.h5", **options)
    assert_same(wl.load(path), WEIGHTS)
    before = open_resources()[0]
    archive = write_archive(tmp_path / "m.keras", {"model.weights.h5": path.read_bytes()})
    checkpoint = wl.open(archive)
    assert_same(checkpoint.load(), WEIGHTS)
    assert open_resources()[0] == before


def test_unusual_datasets_equal_h5py(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w", userblock_size=512) as file:
        file["scalar"], file["flags"] = np.int64(7), np.array([True, False])
        file["empty"], file["complex"] = np.zeros((0, 2)), np.array([1 + 2j], np.complex64)
        file.create_dataset("unwritten", (3,), np.float32, fillvalue=2.5)
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        file.create_dataset("narrow", data=np.array([-3, 5]), dtype=h5py.Datatype(narrow))
        wanted = {name: torch.tensor(file[name][()]) for name in file}
        file["words"] = ["a", "b"]
    assert_same(wl.load(tmp_path / "m.h5"), wanted)
    assert wl.open(tmp_path / "m.h5").metadata == {"skipped:words": "string [2]"}


def test_a_dataset_of_another_type_is_listed_and_refused(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["records"] = np.zeros(2, [("a", "f4"), ("b", "i2")])
    with pytest.raises(wl.CheckpointError, match=r"'records' in .*m\.h5"):
        wl.load(tmp_path / "m.h5")


@pytest.mark.parametrize("kind", ["external link", "soft link", "storage", "virtual", "cycle"])
def test_pointers_to_elsewhere_are_refused(tmp_path, kind):
    other = str(write_h5(tmp_path / "other.h5", {"w": randn(4)}))
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if kind == "storage":
            file.create_dataset("w", (4,), np.uint8, external=[(other, 0, 4)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((4,), np.float32)
            layout[:] = h5py.VirtualSource(other, "w", (4,))
            file.create_virtual_dataset("w", layout)
        else:
            links = {
                "external link": h5py.ExternalLink(other, "w"),
                "soft link": h5py.SoftLink("/"),
            }
            file["w"] = links.get(kind, file["/"])
    with pytest.raises(wl.CheckpointError, match=r"never followed|linked twice"):
        wl.open(tmp_path / "m.h5")


def test_npz_arrays_equal_numpy(tmp_path):
    arrays = {
        "0": np.asfortranarray(randn(3, 4).numpy()),
        "1": np.arange(4, dtype=">i4"),
        "2": np.float32(1.5),
    }
    path = write_archive(tmp_path / "m.keras", npz(__root__=arrays, plain=arrays["0"]))
    wanted = {"vars/0": randn(3, 4), "vars/1": torch.arange(4).int(), "vars/2": torch.tensor(1.5)}
    assert_same(wl.load(path), wanted | {"plain": randn(3, 4)})


def test_a_function_in_npz_weights_is_never_called(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    path = write_archive(tmp_path / "m.keras", npz(dense={"0": Call()}))
    with pytest.raises(wl.CheckpointError, match="dense/vars/0"):
        wl.load(path)
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("case", ["float32.keras", "npz_float32.keras", "legacy.h5"])
def test_a_file_that_is_cut_short_is_refused(written, tmp_path, case):
    content = (written / case).read_bytes()
    for size in [*range(0, len(content), 997), len(content) - 1]:
        (tmp_path / case).write_bytes(content[:size])
        with pytest.raises(wl.CheckpointError, match=case):
            wl.open(tmp_path / case)


@pytest.mark.parametrize("size", [0, 2**64 - 16, 30])
def test_a_damaged_heap_of_strings_does_not_hang_hdf5(tmp_path, size):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = "{}" * 50 + "\1"
    content = bytearray(path.read_bytes())
    at = content.index(b"GCOL") + 24
    content[at : at + 200] = size.to_bytes(8, "little").ljust(200, b"\0")
    path.write_bytes(content)
    with pytest.raises(wl.CheckpointError, match="heap of strings"):
        wl.open(path)


@pytest.mark.parametrize(
    "fault",
    [
        "__import__('ctypes').string_at(0)",
        "signal.setitimer(signal.ITIMER_PROF, 0.01); sum(range(2**60))",
    ],
)
def test_a_crash_or_a_hang_in_hdf5_is_an_error(tmp_path, monkeypatch, request, fault):
    checkpoint = wl.open(path := write_h5(tmp_path / "m.h5", chunks=True))
    # Which files crash the library depends on its build, so the workers get one that always does.
    (tmp_path / "h5py.py").write_text(f"import signal\ndef File(*_): {fault}")
    monkeypatch.syspath_prepend(tmp_path)
    hdf5._start_server.cache_clear()
    request.addfinalizer(hdf5._start_server.cache_clear)
    for call in (lambda: wl.open(path), checkpoint.load):
        with pytest.raises(wl.CheckpointError, match=r"m\.h5 is corrupt.*crashed or hung"):
            call()


def test_hdf5_is_read_after_its_server_has_exited(tmp_path, monkeypatch):
    start, gone = hdf5._start_server, [f"\0{tmp_path.name}-{os.getpid()}"]
    monkeypatch.setattr(
        hdf5, "_start_server", cache(lambda: gone.pop() if gone else start.__wrapped__())
    )
    before = open_resources()[0]
    assert_same(wl.load(write_h5(tmp_path / "m.h5", chunks=True)), WEIGHTS)
    assert not gone and open_resources()[0] == before


def test_verify_finds_a_flipped_bit_in_an_archive(tmp_path):
    weights = write_h5(tmp_path / "m.h5").read_bytes()
    path = write_archive(tmp_path / "m.keras", {"model.weights.h5": weights})
    verify(path)
    flip(path, wl.open(path)["layers/dense/vars/0"]._offset)
    with pytest.raises(wl.CheckpointError, match=r"model\.weights\.h5' fails its CRC"):
        verify(path)


def test_inflation_past_the_limit_is_refused(tmp_path):
    members = {"model.weights.h5": bytes(80_000_000)}
    with pytest.raises(wl.CheckpointError, match=r"inflate to 80\.0 MB, over the limit"):
        wl.open(write_archive(tmp_path / "m.keras", members, zipfile.ZIP_DEFLATED))
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", (10**6, 10**6), np.float32, compression="gzip")
    with pytest.raises(wl.CheckpointError, match=r"inflate to 4\.0 TB, over the limit"):
        wl.open(tmp_path / "m.h5")


def test_an_asset_may_not_point_outside_its_archive(tmp_path):
    members = {"model.weights.h5": write_h5(tmp_path / "m.h5").read_bytes(), "assets/../../x": "x"}
    with pytest.raises(wl.CheckpointError, match="outside"):
        wl.open(write_archive(tmp_path / "m.keras", members))


def test_opening_a_remote_file_takes_few_small_reads(tmp_path):
    file = CountedFile(write_h5(tmp_path / "m.h5", WEIGHTS | {"w": randn(999, 999)}).read_bytes())
    assert len(read_file(file, "m.h5").tensors) == 3
    assert len(file.reads) < 6
    assert sum(file.reads) < file.size / 10


def test_without_h5py_the_message_names_the_extra(tmp_path, monkeypatch):
    path = write_h5(tmp_path / "m.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(wl.WeightLoaderError, match=r"weight-loader\[keras\]"):
        wl.open(path)


@pytest.mark.parametrize("policy", ["bfloat16", "float32"])
def test_opaque_pairs_of_bytes_are_bfloat16_if_a_legacy_config_says_so(tmp_path, policy):
    weight = randn(3, dtype=torch.bfloat16)
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file["kernel"] = weight.view(torch.int16).numpy().view("V2")
        file.attrs["model_config"] = json.dumps({"dtype": {"config": {"name": policy}}})
    if policy == "bfloat16":
        assert_same(wl.load(path), {"kernel": weight})
    else:
        assert wl.open(path)["kernel"].dtype is None
