"""The parts of a model that lie beside its weights come along, or a warning names them."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import weight_loader as wl
from tests.export.outputs import snapshot
from tests.lora.handmade import Net, factors, state, write_peft
from tests.support import layers, randn, write_file, write_shards
from weight_loader.export import sentence_transformers
from weight_loader.sources import LocalFolder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODULES = {
    "": "Transformer",
    "1_Pooling": "Pooling",
    "2_Dense": "Dense",
    "3_Normalize": "Normalize",
}


def add_modules(folder, modules=MODULES):
    """Returns the files that it wrote."""
    before = snapshot(folder)
    listed = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules.items()]
    files = {
        "modules.json": listed,
        "config_sentence_transformers.json": {"prompts": {"query": "Q: "}},
        "sentence_bert_config.json": {"max_seq_length": 8},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 32, "out_features": 4},
    }
    for name, fields in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(fields))
    write_file(folder / "2_Dense/model.safetensors", {"linear.weight": randn(4, 32)})
    return {name: data for name, data in snapshot(folder).items() if name not in before}


def sidecars_of(folder):
    return {name: data for name, data in snapshot(folder).items() if name != "model.safetensors"}


@pytest.fixture
def source(tmp_path):
    return write_shards(tmp_path / "source", layers())


def test_an_embedding_models_modules_come_along_and_can_be_replaced(source, tmp_path):
    modules = add_modules(source)
    for _ in range(2):
        wl.convert(source, tmp_path / "out", dtype="f16", overwrite=True)
        assert sidecars_of(tmp_path / "out") == modules
    with pytest.warns(UserWarning, match="none of the modules in .*modules.json"):
        wl.convert(source, tmp_path / "out.safetensors")


def test_modules_are_found_where_subfolders_cannot_be_listed(source):
    local = LocalFolder(str(source))
    remote = SimpleNamespace(name=local.name, names=local.names, file=local.file)
    modules = add_modules(source)
    assert sentence_transformers.find(remote).keys() == modules.keys()
    (source / "2_Dense/model.safetensors").unlink()
    with pytest.warns(UserWarning, match="module '2_Dense'"):
        sentence_transformers.find(remote)


def test_a_module_outside_the_folder_is_not_followed(source, tmp_path):
    add_modules(source, {"../source/2_Dense": "Dense"})
    with pytest.warns(UserWarning, match="No module is copied.*outside its folder"):
        wl.convert(source, tmp_path / "out")
    assert sidecars_of(tmp_path / "out") == {}


def test_a_head_beside_the_model_is_named_but_no_copy_or_training_state(source, tmp_path):
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "optimizer.pt", "rng_state.pth"):
        (source / name).write_text("other")
    wl.convert(source, tmp_path / "quiet")
    torch.save({"weight": randn(1, 32)}, source / "sparse_linear.pt")
    with pytest.warns(UserWarning, match=r"the weights 'sparse_linear\.pt', which are left out"):
        wl.convert(source, tmp_path / "out")


def test_a_projector_beside_an_adapter_is_named(tmp_path):
    folder = write_peft(tmp_path / "adapter", factors())
    torch.save({"mm_projector.weight": randn(2, 2)}, folder / "non_lora_trainables.bin")
    with pytest.warns(UserWarning, match=r"non_lora_trainables\.bin"):
        wl.convert(folder / "adapter_model.safetensors", tmp_path / "out")
    base = write_file(tmp_path / "base.safetensors", state(Net()))
    for fuse in (wl.load, partial(wl.convert, dest=tmp_path / "fused")):
        with pytest.warns(UserWarning, match=r"'non_lora_trainables\.bin', which are not fused"):
            fuse(base, lora=folder)
