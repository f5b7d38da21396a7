import pytest
import torch
from safetensors.torch import save_file

import weight_loader as wl
from tests.support import assert_same, layers, write_file, write_shards

OTHER = {"other": torch.ones(2)}


@pytest.mark.parametrize("keep_index", [True, False])
def test_files_beside_the_model_are_passed_over(tmp_path, keep_index):
    write_shards(tmp_path, layers())
    if not keep_index:
        (tmp_path / "model.safetensors.index.json").unlink()
    for name in ("consolidated", "adapter_model", "optimizer"):
        write_file(tmp_path / f"{name}.safetensors", OTHER)
    for name in ("._model.safetensors", "._model.safetensors.index.json", "training_args.bin"):
        (tmp_path / name).write_text("junk")
    assert_same(wl.load(tmp_path), layers())


@pytest.mark.parametrize("name", ["consolidated", "diffusion_pytorch_model", "anything"])
def test_a_lone_file_is_the_model(tmp_path, name):
    write_file(tmp_path / f"{name}.safetensors", layers())
    assert_same(wl.load(tmp_path), layers())


@pytest.mark.parametrize(
    ("names", "second"),
    [
        (("model.bf16", "model.fp16"), layers()),
        (("step-1", "step-2"), layers()),
        (("unet", "vae"), OTHER),
    ],
)
def test_two_candidate_models_are_listed(tmp_path, names, second):
    for name, tensors in zip(names, (layers(), second), strict=True):
        write_file(tmp_path / f"{name}.safetensors", tensors)
    with pytest.raises(wl.CheckpointError, match="more than one candidate") as caught:
        wl.open(tmp_path)
    assert all(f"{name}.safetensors" in str(caught.value) for name in names)


@pytest.mark.parametrize(
    ("model", "others"),
    [
        ("pytorch_model.bin", ["value_head.safetensors", "mm_projector.bin"]),
        ("model.safetensors", ["model.fp16.safetensors", "x.safetensors.index.json"]),
        ("model-00001-of-00001.safetensors", ["value_head.safetensors", "pytorch_model.bin"]),
        ("diffusion_pytorch_model.safetensors", ["diffusion_pytorch_model.non_ema.safetensors"]),
        ("diffusion_pytorch_model.bin", ["diffusion_pytorch_model.fp16.safetensors"]),
    ],
)
def test_the_usual_name_wins_over_variants_and_side_files(tmp_path, model, others):
    (torch.save if model.endswith(".bin") else save_file)(layers(), tmp_path / model)
    for name in others:
        write_file(tmp_path / name, OTHER)
    assert_same(wl.load(tmp_path), layers())


def test_a_config_can_name_the_weights(tmp_path):
    write_file(tmp_path / "final.safetensors", layers())
    write_file(tmp_path / "head.safetensors", OTHER)
    (tmp_path / "config.json").write_text('{"transformers_weights": "final.safetensors"}')
    assert_same(wl.load(tmp_path), layers())
    write_file(tmp_path / "model.safetensors", OTHER)
    with pytest.warns(UserWarning, match=r"'model\.safetensors' is not read"):
        assert_same(wl.load(tmp_path), layers())
    (tmp_path / "config.json").write_text('{"transformers_weights": "final.safetensors",}')
    with pytest.warns(UserWarning, match=r"config\.json is not valid JSON"):
        assert_same(wl.load(tmp_path), OTHER)


def test_a_path_without_a_model_says_what_is_there(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(wl.CheckpointError, match=r"no model weights.*notes\.txt"):
        wl.open(tmp_path)
    for absent in (tmp_path / "absent", tmp_path / "absent/model.safetensors"):
        with pytest.raises(wl.CheckpointError, match="absent"):
            wl.open(absent)


def test_overlays_replace_and_add_tensors_in_order(tmp_path):
    base = write_shards(tmp_path / "base", layers())
    first = {"norm.weight": torch.ones(5), "embed.weight": torch.ones(3)}
    second = {"norm.weight": torch.zeros(7)} | OTHER
    overlays = [
        write_file(tmp_path / f"{n}.safetensors", t, {"by": n})
        for n, t in (("a", first), ("b", second))
    ]
    checkpoint = wl.open(base, overlays)
    assert_same(checkpoint.load(), layers() | first | second)
    assert list(checkpoint)[-3:] == ["embed.weight", "norm.weight", "other"]
    assert checkpoint.metadata == {"by": "b"}
    assert_same(wl.load(base, overlays=overlays[0]), layers() | first)
