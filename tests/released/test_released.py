"""The files that commit 673d766 wrote go on opening, to the values that it was given."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import weight_loader as wl
from tests.export.outputs import command
from tests.released.write import FACTORS, KERAS, MEMBERS, MODEL, VARIABLE
from tests.support import assert_same

FILES = Path(__file__).with_name("673d766")
TENSORFLOW = {
    VARIABLE: torch.tensor([[3.0, 4.0], [1.0, 2.0]]),
    "save_counter/.ATTRIBUTES/VARIABLE_VALUE": torch.tensor(1),
}


@pytest.mark.parametrize(
    ("name", "expected", "needs"),
    [
        ("model.safetensors", MODEL, []),
        ("shards", MODEL, []),
        ("keras.safetensors", KERAS, []),
        ("keras.weights.h5", KERAS, ["h5py"]),
        ("keras.keras", KERAS, ["h5py"]),
        (
            "tensorflow",
            TENSORFLOW,
            ["google_crc32c", "cramjam", "google.protobuf"],
        ),
    ],
)
def test_a_checkpoint_loads_and_verifies(name, expected, needs, capsys):
    for module in needs:
        pytest.importorskip(module)
    assert_same(wl.load(FILES / name), expected)
    assert command(capsys, "verify", FILES / name)[0] == 0


def test_metadata_is_read():
    assert wl.open(FILES / "model.safetensors").metadata["modelspec.title"] == "Tiny"


def test_an_adapter_is_fused_at_its_strength():
    down, up = FACTORS.values()
    fused = wl.load(FILES / "shards", "fc", lora=FILES / "adapter")
    assert_same(fused["fc.weight"], (MODEL["fc.weight"] + 2 * up @ down).bfloat16())


def test_a_keras_model_in_safetensors_becomes_an_archive_again(tmp_path):
    pytest.importorskip("h5py")
    wl.convert(FILES / "keras.safetensors", tmp_path / "out.keras")
    with zipfile.ZipFile(tmp_path / "out.keras") as archive:
        assert {name: archive.read(name) for name in MEMBERS} == MEMBERS


def test_a_folder_is_saved_over(tmp_path):
    folder = shutil.copytree(FILES / "shards", tmp_path / "shards")
    wl.save(KERAS, folder, overwrite=True)
    assert [path.name for path in folder.iterdir()] == ["model.safetensors"]
    assert_same(wl.load(folder), KERAS)
