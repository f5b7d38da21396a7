import shutil
import sys

import pytest
import torch

import weight_loader as wl
from tests.formats import oracle
from tests.formats.oracle import decoded, expected, flip, verify
from tests.fuzz.tensorflow_index import entry, write_bundle
from tests.support import assert_same

for module in ("cramjam", "google_crc32c", "google.protobuf"):
    pytest.importorskip(module)

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.fixture
def written(tmp_path_factory):
    return oracle.written(tmp_path_factory)


@pytest.fixture
def copy(written, tmp_path):
    return lambda case: shutil.copytree(written / case, tmp_path / case)


@pytest.mark.parametrize("case", ["object", "saved_model", "shards", "partitioned", "grid", "many"])
def test_what_tensorflow_writes_equals_what_it_reads_and_is_read_natively(written, case):
    assert_same(wl.load(written / case), expected(written, case))
    assert not decoded(written / case)
    verify(written / case)


def test_other_peoples_files_equal_tensorflow(written, samples):
    folders = list(samples.glob("tensorflow/*"))
    assert len(folders) >= 3
    for folder in folders:
        assert_same(wl.load(folder), expected(written, folder.name))
        verify(folder)


@pytest.mark.parametrize(
    ("case", "entry"),
    [
        ("object", "ckpt-2"),
        ("object", "ckpt-2.index"),
        ("object", "ckpt-2.data-00000-of-00001"),
        ("object", "checkpoint"),
        ("partitioned", "model.ckpt"),
        ("saved_model", "saved_model.pb"),
        ("saved_model", "variables"),
        ("saved_model", "variables/variables"),
    ],
)
def test_each_way_to_name_a_checkpoint_works(written, case, entry):
    assert_same(wl.load(written / case / entry), expected(written, case))


def test_a_relative_prefix_is_not_taken_for_a_hub_id(written, monkeypatch):
    monkeypatch.setattr("weight_loader.sources.hub.locate", None)
    monkeypatch.chdir(written)
    assert wl.load("object/ckpt-1")["scalar" + VALUE] == 2.5


def test_the_state_file_may_give_an_absolute_path_even_a_stale_one(written, copy, tmp_path):
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{written}/object/ckpt-1"')
    assert wl.load(tmp_path)["scalar" + VALUE] == 2.5
    state = (folder := copy("object")) / "checkpoint"
    state.write_text(f'model_checkpoint_path: "{tmp_path}/gone/ckpt-1"')
    assert wl.load(folder)["scalar" + VALUE] == 2.5
    state.write_text('model_checkpoint_path: "ckpt-9"')
    with pytest.raises(wl.CheckpointError, match=r"'ckpt-9', whose \.index file is missing"):
        wl.open(folder)
    state.write_text("nonsense")
    with pytest.raises(wl.CheckpointError, match="not the state file"):
        wl.open(folder)
    state.unlink()
    with pytest.raises(wl.CheckpointError, match="more than one candidate"):
        wl.open(folder)


@pytest.mark.parametrize("case", ["partitioned", "shards", "grid"])
@pytest.mark.parametrize("part", [(slice(1, 3),), (slice(1, None, 2), slice(1, 150, 3))])
def test_a_partitioned_variable_takes_slices_and_casts(written, case, part):
    whole = {name: t for name, t in expected(written, case).items() if t.ndim == 2}
    loaded = wl.load(written / case, names=whole, slices=lambda _: part, dtype=torch.float16)
    assert_same(loaded, {name: tensor[part].half() for name, tensor in whole.items()})


def test_strings_leave_a_note_and_the_object_graph_none(written):
    assert wl.open(written / "object").metadata == {f"skipped:words{VALUE}": "string [2]"}


def test_verify_finds_a_flipped_bit_anywhere_in_the_data(copy):
    data = (folder := copy("object")) / "ckpt-2.data-00000-of-00001"
    for offset in range(0, data.stat().st_size, 101):
        flip(data, offset)
        with pytest.raises(wl.CheckpointError, match=r"data-00000-of-00001 is corrupt"):
            verify(folder)
        flip(data, offset)


def test_a_damaged_index_is_refused(copy):
    index = (folder := copy("partitioned")) / "model.ckpt.index"
    content = index.read_bytes()
    flip(index, 20)
    with pytest.raises(wl.CheckpointError, match="fails its CRC"):
        wl.open(folder)
    for size in range(0, len(content), 11):
        index.write_bytes(content[:size])
        with pytest.raises(wl.CheckpointError, match=r"model\.ckpt\.index"):
            wl.open(folder)


def test_a_short_or_missing_data_file_is_refused(copy):
    data = sorted((folder := copy("shards")).glob("*.data-*"))[1]
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(wl.CheckpointError, match=rf"{data.name} is .* cut short"):
        wl.open(folder)
    data.unlink()
    with pytest.raises(wl.CheckpointError, match=f"{data.name} is missing"):
        wl.open(folder)


@pytest.mark.parametrize(
    "parts", [[(0, 2), (1, 2)], [(0, 2)], [(0, 2), (3, 2)], [(0, 2), (0, 2)], [(-1, 2), (1, 2)]]
)
def test_parts_that_do_not_tile_their_variable_are_refused(tmp_path, parts):
    good = write_bundle(tmp_path, entry("w", (4,), parts=[[(0, 2)], [(2, 2)]]))
    assert wl.load(good)["w"].shape == (4,)
    with pytest.raises(wl.CheckpointError, match=r"parts? of 'w'"):
        wl.open(write_bundle(tmp_path, entry("w", (4,), parts=[[part] for part in parts])))


def test_parts_that_overlap_in_a_grid_are_refused(tmp_path):
    parts = [[(0, 1), (0, 2)], [(0, 2), (0, 1)]]
    with pytest.raises(wl.CheckpointError, match="overlap"):
        wl.open(write_bundle(tmp_path, entry("w", (2, 2), parts=parts)))


@pytest.mark.parametrize("wrong", [{"offset": -4}, {"size": 4}, {"shard_id": 1}, {"dtype": 99}])
def test_an_entry_that_is_wrong_is_refused(tmp_path, wrong):
    with pytest.raises(wl.CheckpointError, match="'w'"):
        wl.load(write_bundle(tmp_path, entry("w", (4,), **wrong)))


def test_without_its_libraries_the_message_names_the_extra(tmp_path, monkeypatch):
    path = write_bundle(tmp_path, entry("w", (4,)))
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(wl.WeightLoaderError, match=r"weight-loader\[tensorflow\]"):
        wl.open(path)
