import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch

import weight_loader as wl
from tests.formats.oracle import PYTHON, flip
from tests.support import assert_same, layers, randn, write_file

for module in ("h5py", "google_crc32c", "cramjam", "google.protobuf"):
    pytest.importorskip(module)

FEATURES = {"g": (list("abcd"), ["d", "new", "a", "c", "newer", "b"])}
CONFIG = json.dumps({"class_name": "Sequential", "config": {}})


def in_tensorflow(step, root):
    if not PYTHON.exists():
        pytest.skip("needs real Keras and TensorFlow; run `make .venv-tf/.made`")
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("with_tensorflow.py"), step, root],
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    in_tensorflow("write", folder := tmp_path_factory.mktemp("tensorflow"))
    return folder


@pytest.fixture(scope="module")
def results(root):
    for name, middle in (("by-file", "middle.safetensors"), ("by-folder", "middle")):
        wl.convert(root / "text.keras", root / middle, max_shard_size=200)
        wl.convert(root / middle, root / f"{name}.keras")
    wl.convert(root / "dense.keras", root / "dense.weights.h5")
    for source, dest, name in (
        ("dense.keras", "warm.weights.h5", "layers/dense/vars/0"),
        ("objects", "warm-objects", "net/kernel/.ATTRIBUTES/VARIABLE_VALUE"),
    ):
        wl.warm_start(root / source, root / dest, FEATURES, {name: {0: "g"}})
    with pytest.warns(UserWarning, match="'kernel/Adam' may be the optimizer's"):
        wl.warm_start(root / "names", root / "warm-names", FEATURES, {"kernel": {0: "g"}})
    in_tensorflow("check", root)
    return json.loads((root / "results.json").read_text())


@pytest.mark.parametrize("case", ["round_trips", "weights", "objects", "names"])
def test_real_keras_and_tensorflow_restore_it_and_give_the_old_outputs(results, case):
    assert results[case] == "passed", results[case]


def test_a_corrupt_variable_does_not_get_a_fresh_crc(root, tmp_path):
    source = shutil.copytree(root / "names", tmp_path / "names")
    flip(source / "model.data-00000-of-00001", 0)
    axes = {"kernel": {0: "g"}, "kernel/Adam": {0: "g"}}
    with pytest.raises(wl.CheckpointError, match="CRC"):
        wl.warm_start(source, tmp_path / "out", FEATURES, axes)


def test_what_safetensors_cannot_hold_is_not_dropped_in_silence(root, tmp_path):
    with pytest.warns(UserWarning, match="net/note.*left out"):
        wl.convert(root / "objects", tmp_path / "out")


@pytest.mark.filterwarnings("ignore:Keras will not load")
@pytest.mark.parametrize("middle", ["middle", "middle.safetensors"])
def test_an_archives_members_keep_their_bytes(tmp_path, middle):
    (source := tmp_path / "unzipped").mkdir()
    tensors = {"layers/a/vars/0": randn(2, 3), "vars/0": torch.tensor(True), "e": torch.empty(0)}
    wl.save(tensors, source / "model.weights.h5")
    members = {"config.json": CONFIG.encode(), "metadata.json": b"{ }", "assets/a/b": b"\xff\0\r\n"}
    for name, content in members.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    wl.convert(source, tmp_path / middle)
    wl.convert(tmp_path / middle, tmp_path / "out.keras")
    with zipfile.ZipFile(tmp_path / "out.keras") as archive:
        assert {name: archive.read(name) for name in members} == members
    assert_same(wl.load(tmp_path / "out.keras"), tensors)


def test_an_asset_cannot_be_written_outside_the_destination(tmp_path):
    metadata = {"config.json": CONFIG, "assets/../../../escaped": "x"}
    source = write_file(tmp_path / "in.safetensors", layers(), metadata)
    with pytest.raises(wl.CheckpointError, match="outside its folder"):
        wl.convert(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("tensors", "name", "message"),
    [
        (layers(), "out.keras", "needs a Keras config"),
        ({"a": randn(1), "a/b": randn(1)}, "out.weights.h5", "both a tensor and a group"),
        ({"a//b": randn(1)}, "out.weights.h5", "not a path"),
        ({"a": randn(1, dtype=torch.float8_e5m2)}, "out.weights.h5", "cannot hold"),
    ],
)
def test_what_keras_cannot_hold_is_refused(tmp_path, tensors, name, message):
    with pytest.raises(wl.CheckpointError, match=message):
        wl.save(tensors, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_names_that_keras_3_does_not_look_for_get_a_warning_and_true_advice(tmp_path):
    source = write_file(tmp_path / "in.safetensors", {"model_weights/dense/kernel": randn(2)})
    with pytest.warns(UserWarning, match="Keras will not load 'model_weights/dense/kernel'"):
        wl.convert(source, tmp_path / "out.weights.h5")
    with pytest.raises(wl.CheckpointError, match="load it in Keras"):
        wl.convert(source, tmp_path / "out.keras")


def test_a_part_of_a_keras_model_is_not_passed_off_as_the_whole(tmp_path, recwarn):
    tensors = {f"{group}/vars/0": randn(2) for group in ("layers/a", "layers/b", "optimizer")}
    source = write_file(tmp_path / "in.safetensors", tensors, {"config.json": CONFIG})
    wl.convert(source, tmp_path / "layers.keras", prefix="layers")
    assert not recwarn
    with pytest.raises(wl.CheckpointError, match="leaves out 'layers/b/vars/0'"):
        wl.convert(source, tmp_path / "out.keras", prefix="layers/a")
    with pytest.warns(UserWarning, match="leaves out 'layers/b/vars/0'"):
        wl.convert(source, tmp_path / "out.weights.h5", prefix="layers/a")
