import json
import os

import pytest
import torch

import weight_loader as wl
from tests.support import randn, write_file

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


def write(folder, changes=(), dtype=torch.bfloat16, quantize=None, **config):
    tensors = {UP: randn(32, 32).to(dtype), NORM: randn(32).to(dtype)} | dict(changes)
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    folder.mkdir()
    write_file(folder / "model.safetensors", wl.load(tensors, quantize=quantize))
    (folder / "config.json").write_text(json.dumps({"rope_theta": 1e4} | config))
    return folder


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ({"changes": {NORM: None}}, f"lacks '{NORM}'"),
        ({"changes": {"extra.weight": randn(2)}}, "which the model lacks"),
        ({"changes": {NORM: randn(31)}}, "has shape [31]"),
        ({"changes": {NORM: torch.full((32,), torch.nan)}}, "32 NaN"),
        ({"changes": {NORM: torch.full((32,), 1e6)}}, "32 NaN or infinite"),  # as float16
        ({"quantize": "fp8"}, "weight_scale"),
        ({"rope_theta": 5e5}, "rope_theta"),
    ],
)
def test_against_fails_on_what_an_update_would_refuse(command, tmp_path, new, cause):
    old = write(tmp_path / "old", dtype=torch.float16)
    outcome = command("verify", write(tmp_path / "new", **new), "--against", old)
    assert outcome.status == 1 and cause in outcome.err and not outcome.out


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_against_passes_a_trainers_next_step(command, tmp_path, quantize):
    old = write(tmp_path / "old", quantize=quantize)
    new = write(tmp_path / "new", dtype=torch.float32, use_cache=False)
    outcome = command("verify", new, "--against", old, "--strict", "--json")
    assert outcome.status == 0 and json.loads(outcome.out)["against"] == str(old)
    assert "Can replace" in command("verify", new, "--against", old).out
    os.truncate(new / "model.safetensors", 1000)
    assert "cut short" in command("verify", new, "--against", old).err


def test_against_fails_on_a_head_that_has_left_its_embeddings(command, tmp_path):
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    values = randn(8, 32).bfloat16()
    old = write(tmp_path / "old", {embedding: values}, tie_word_embeddings=True)
    for factor, status in ((1, 0), (2, 1)):
        changes = {embedding: values, head: values * factor}
        new = write(tmp_path / f"new-{factor}", changes, tie_word_embeddings=True)
        outcome = command("verify", new, "--against", old)
        assert outcome.status == status and ("different values" in outcome.err) == bool(status)


def test_strict_fails_on_a_warning(command, tmp_path):
    masked = write(tmp_path / "masked", {NORM: torch.full((32,), -torch.inf)})
    for flags in ([], ["--against", masked]):
        lenient, strict = (command("verify", masked, *flags, *more) for more in ([], ["--strict"]))
        assert (lenient.status, strict.status) == (0, 1)
        assert NORM in lenient.err and NORM in strict.err and "OK" not in strict.out
    report = json.loads(command("verify", masked, "--strict", "--json").out)
    assert not report["ok"] and NORM in report["warnings"][0]
