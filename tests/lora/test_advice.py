import shutil

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, state, write_peft
from tests.lora.models import adapt, assert_close, logits, tiny
from tests.support import write_file


@pytest.mark.parametrize("targets", [None, "all-linear", "up|do.*", ["up", "down", "other"]])
def test_a_config_that_covers_the_tensors_is_taken(tmp_path, targets):
    folder = write_peft(tmp_path, factors(), target_modules=targets)
    assert wl.open_adapter(folder).targets == ["down", "up"]


@pytest.mark.parametrize("targets", [["up"], ["up", "own"], "up|dow"])
def test_another_adapters_config_is_refused(tmp_path, targets):
    folder = write_peft(tmp_path, factors(), target_modules=targets)
    other = (folder / "adapter_model.safetensors").rename(folder / "other.safetensors")
    with pytest.raises(wl.AdapterError, match=r"'down'.*target_modules.*folder of its own"):
        wl.open_adapter(other)


def test_an_adapter_in_a_subfolder_is_pointed_to(tmp_path):
    write_peft(tmp_path / "sql", factors())
    with pytest.raises(wl.AdapterError, match="subfolder 'sql'"):
        wl.open_adapter(tmp_path)


@pytest.mark.parametrize("entry", ["", "adapters.safetensors"])
def test_an_mlx_adapter_is_refused_as_such(samples, entry):
    with pytest.raises(wl.AdapterError, match="from MLX"):
        wl.open_adapter(samples / "safetensors/mlx_lora" / entry)


def test_lora_bias_needs_a_bias_to_go_into(tmp_path):
    tensors = factors(("lm_head",)) | {"lm_head.lora_B.bias": torch.ones(24)}
    base = write_file(tmp_path / "base.safetensors", state(Net()))
    with pytest.raises(wl.AdapterError, match=r"lora_bias.*bias of zeros"):
        wl.load(base, lora=write_peft(tmp_path / "a", tensors, lora_bias=True))


def test_a_model_in_pefts_wrappers_is_refused(tmp_path):
    with pytest.raises(wl.AdapterError, match="Unwrap"):
        wl.LoraSwapper(adapt(tiny("llama"), tmp_path))


@pytest.mark.parametrize(
    "fields",
    [
        {"layers_to_transform": [0]},
        {"layers_to_transform": 1},
        {"exclude_modules": ["q_proj"]},
        {"exclude_modules": r".*\.1\..*"},
    ],
    ids=str,
)
def test_factors_that_peft_would_pass_over_are_refused(tmp_path, fields):
    model, targets = tiny("llama"), ["q_proj", "up_proj", "lm_head"]
    model.save_pretrained(base := tmp_path / "base")
    narrow = adapt(model, tmp_path / "narrow", target_modules=targets, **fields)
    assert_close(wl.from_pretrained(base, lora=tmp_path / "narrow"), logits(narrow))
    adapt(model, wide := tmp_path / "wide", target_modules=targets)
    shutil.copy(tmp_path / "narrow/adapter_config.json", wide)
    with pytest.raises(wl.AdapterError, match=f"which {next(iter(fields))} in"):
        wl.open_adapter(wide)


def test_a_trained_copy_that_the_file_lacks_is_refused(tmp_path):
    wl.LoraSwapper(Net()).add("a", write_peft(tmp_path, factors(), modules_to_save=["absent"]))
    with pytest.raises(wl.AdapterError, match=r"modules_to_save.*no 'lm_head.weight'"):
        wl.LoraSwapper(Net()).add("a", write_peft(tmp_path, factors(), modules_to_save=["lm_head"]))


def test_a_ranks_view_without_slices_is_pointed_to_them(tmp_path):
    swapper = wl.LoraSwapper({"up.weight": torch.ones(8, 16)})
    with pytest.raises(wl.AdapterError, match="pass slices="):
        swapper.add("a", write_peft(tmp_path, factors(["up"])))
