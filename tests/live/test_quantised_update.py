"""Updates from and into quantised models. A conversion and a fresh load are the reference."""

import json

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import NAME, adapter, make, weight
from tests.quantised.test_swaps import halves
from tests.support import assert_same
from weight_loader.checkpoint import open as open_checkpoint
from weight_loader.engines.serving.comparison import encoded_like
from weight_loader.live import staging

pytestmark = pytest.mark.filterwarnings("ignore:The adapter takes")


def floats(by):
    return {NAME: weight() * by, "model.norm.weight": weight()[0] * by}


def save(tensors, folder):
    wl.save(tensors, folder)
    return folder


def copies(views):
    return {name: view.clone() for name, view in views.items()}


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("slices", [None, halves(0), halves(1)])
@pytest.mark.parametrize("target", ["fp8", "fp8-block"])
def test_floats_are_quantised_on_their_way_in(target, slices, has_room, tmp_path, monkeypatch):
    old = save(wl.load(floats(1), quantize=target), tmp_path / "old")
    new, expected = save(floats(-3), tmp_path / "new"), wl.load(floats(-3), quantize=target)
    lora, _ = adapter(tmp_path / "lora", weight())
    views = wl.load(old, slices=slices)
    swapper = wl.LoraSwapper(views, old, "host" if has_room else "disk", slices)
    swapper.add("a", lora)
    swapper.activate("a")
    monkeypatch.setattr(staging, "fits_in_memory", lambda size, _: has_room or not size)
    swapper.update(new)
    assert_same(views, wl.load(expected, lora=lora, slices=slices))
    swapper.activate(None)
    assert_same(views, wl.load(expected, slices=slices))


def test_a_trainers_tensors_go_into_a_model_that_has_no_base(device):
    views = wl.load(floats(1), quantize="fp8-block", device=device)
    trained = {f"module.{name}": tensor.to(device) for name, tensor in floats(2).items()}
    wl.LoraSwapper(views).update(trained)
    assert_same(views, wl.load(floats(2), quantize="fp8-block", device=device))


@pytest.mark.parametrize("kind", ["FP8_DYNAMIC", "FP8_BLOCK", "block"])
def test_the_codes_are_those_of_the_library_that_made_the_model(kind, tmp_path):
    made = make(kind)
    base = made.write(tmp_path)
    views = {name: torch.zeros_like(tensor) for name, tensor in wl.load(base).items()}
    wl.LoraSwapper(views, base).update({NAME: weight()}, partial=True)
    # The libraries divide in bf16, or multiply by a reciprocal, so a few codes are a step apart.
    for name, stored in wl.load(base, names=lambda info: info.name.startswith(NAME)).items():
        step = 1 / 7 if name == NAME else 2**-7
        torch.testing.assert_close(views[name].float(), stored.float(), rtol=step, atol=2**-9)
        assert (views[name].float() == stored.float()).float().mean() > 0.9 or name != NAME


@pytest.mark.parametrize(
    ("kind", "values", "cause"),
    [
        ("block", weight().index_fill(0, torch.tensor(200), torch.inf), "NaN or infinity"),
        ("block", weight()[:200], "has shape"),
        ("FP8", weight(), "quantise the checkpoint first"),
        ("W8A8", weight(), "quantise the checkpoint first"),
        ("gptq", weight(), "lacks"),
    ],
)
def test_floats_that_cannot_become_the_models_codes_change_nothing(kind, values, cause, tmp_path):
    views = wl.load(base := make(kind).write(tmp_path))
    before = copies(views)
    with pytest.raises((wl.MismatchError, wl.CheckpointError), match=cause):
        wl.LoraSwapper(views, base).update({NAME: values}, partial=True)
    assert_same(views, before)


def test_codes_of_the_same_shapes_and_another_meaning_are_refused(tmp_path):
    old, new = (make("gptq").write(tmp_path / name) for name in ("old", "new"))
    config = json.loads((new / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (new / "config.json").write_text(json.dumps(config))
    swapper = wl.LoraSwapper(wl.load(old), old)
    swapper.update(old)
    with pytest.raises(wl.MismatchError, match="another encoding"):
        swapper.update(new)
    with pytest.raises(wl.MismatchError, match="another encoding"):
        encoded_like(open_checkpoint(new), open_checkpoint(old))


@pytest.mark.parametrize("kind", ["block", "gptq"])
def test_a_model_that_holds_its_base_decoded_decodes_the_next(kind, tmp_path):
    expected = wl.load(base := make(kind).write(tmp_path), dequantize=True)
    views = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    with pytest.raises(wl.MismatchError, match=r"dequantize=True|lacks"):
        wl.LoraSwapper(views).update(base)
    wl.LoraSwapper(views, base).update(base)
    assert_same(views, expected)


@pytest.mark.parametrize("target", ["fp8", "fp8-block"])
def test_an_engine_sees_floats_as_the_checkpoint_that_they_convert_to(target, tmp_path):
    old = open_checkpoint(wl.load(floats(1), quantize=target))
    new = encoded_like(open_checkpoint(save(floats(-3), tmp_path / "new")), old)
    expected, (lora, _) = wl.load(floats(-3), quantize=target), adapter(tmp_path / "a", weight())
    assert_same(new.load(), expected)
    assert_same(new.load(lora=lora), wl.load(expected, lora=lora))
