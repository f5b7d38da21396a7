"""Casts and counts that must allow for quantised weights."""

import json
import warnings

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, randn, write_file

FP8 = torch.float8_e4m3fn


def test_a_cast_to_8_bits_says_that_it_makes_no_scales(tmp_path):
    base = write_file(tmp_path / "base.safetensors", {"up.weight": randn(4, 4)})
    with pytest.warns(UserWarning, match=r"does not quantise.*'up.weight'.*no scales"):
        assert_same(wl.load(base, dtype=FP8), {"up.weight": randn(4, 4).to(FP8)})
    with pytest.warns(UserWarning, match="does not quantise"):
        wl.convert(base, tmp_path / "out", dtype=FP8)


@pytest.mark.parametrize("scale", ["weight_scale_inv", "weight_scale", "scale"])
@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_codes_that_are_widened_without_their_scales_give_a_warning(scale, dtype):
    codes = randn(4, 4).to(dtype)
    checkpoint = wl.open({"a.weight": codes, f"a.{scale}": randn(1), "b.weight": codes})
    with pytest.warns(UserWarning, match=r"^'a.weight' in .* does not apply their scales"):
        checkpoint.load(dtype=lambda _: torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        checkpoint.load("b", dtype=lambda _: torch.float32)


def test_a_quantised_keras_layer_keeps_its_scales(tmp_path):
    pytest.importorskip("h5py")
    layer = [torch.ones(2, 4, dtype=torch.int8), randn(1, 4), torch.arange(300.0)]
    tensors = {f"layers/dense/vars/{number}": tensor for number, tensor in enumerate(layer)}
    wl.save(tensors | {"layers/other/vars/0": randn(2, 2)}, file := tmp_path / "m.weights.h5")
    expected = tensors | {"layers/other/vars/0": randn(2, 2, dtype=torch.bfloat16)}
    assert_same(wl.load(file, dtype=torch.bfloat16), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "config", "count"),
    [
        ("a.weight", torch.float4_e2m1fn_x2, {}, 64),
        ("a.weight_packed", torch.uint8, {}, 64),
        ("a.weight", torch.uint8, {}, 32),
        ("a.qweight", torch.int32, {}, 64),
        ("a.qweight", torch.int32, {"bits": 8}, 32),
        (
            "a.weight_packed",
            torch.int32,
            {"config_groups": {"g": {"weights": {"num_bits": 8}}}},
            32,
        ),
    ],
)
def test_inspect_counts_packed_parameters(tmp_path, capsys, name, dtype, config, count):
    pytest.importorskip("typer")
    from weight_loader.cli.inspect import command

    data = torch.zeros(4, 8, dtype=torch.uint8)
    write_file(tmp_path / "model.safetensors", {name: data.view(dtype)})
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    command(str(tmp_path), as_json=True)
    assert json.loads(capsys.readouterr().out)["parameters"] == count
