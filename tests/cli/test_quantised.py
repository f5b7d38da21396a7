import ast
import json
import re
from pathlib import Path

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import NAME, adapter, make, weight
from tests.support import assert_same, write_file
from weight_loader.cli.output import with_flags

EXACT = {"dequantize": True, "dtype": torch.float32}


@pytest.mark.parametrize("kind", ["edge blocks", "gptq g_idx"])
def test_verify_reports_what_survives_and_the_error_that_it_adds(kind, tmp_path, command):
    base = make(kind).write(tmp_path / "base")
    lora, delta = adapter(tmp_path / "lora", make(kind).decoded)
    old = wl.load(base, **EXACT)[NAME]
    change = wl.load(base, overlays=[wl.load(base, lora=lora)], **EXACT)[NAME] - old
    report = json.loads(command("verify", base, "--lora", lora, "--json").out)
    assert (report["warnings"], report["lora"]["tensors"], report["lora"]["untied"]) == ([], 1, [])
    expected = {
        "weights": 1,
        "kept": float((change * delta).sum() / delta.square().sum()),
        "added_error": float((change - delta).norm() / old.norm()),
    }
    assert report["lora"]["quantised"] == pytest.approx(expected, rel=1e-3)
    assert f"{expected['kept']:.1%} of the delta" in command("verify", base, "--lora", lora).out
    decoded = json.loads(command("verify", base, "--lora", lora, "--dequantize", "--json").out)
    assert decoded["lora"]["quantised"] is None and not decoded["lora"]["untied"]
    assert 0 < decoded["lora"]["rounding_loss"] < 0.5


def test_quantising_with_the_adapter_keeps_it_and_adds_next_to_no_error(tmp_path, command):
    base = write_file(tmp_path / "model.safetensors", {NAME: weight()})
    lora, _ = adapter(tmp_path / "lora", weight())
    report = json.loads(command("verify", base, "--lora", lora, "--quantize", "fp8", "--json").out)
    assert report["lora"]["quantised"]["kept"] == pytest.approx(1, abs=0.05)
    assert report["lora"]["quantised"]["added_error"] < 0.005 and not report["lora"]["untied"]


@pytest.mark.filterwarnings("ignore:The adapter takes")
def test_verify_warns_where_clipping_loses_the_adapter(tmp_path, command):
    base = make("comfy").write(tmp_path / "base")
    lora, _ = adapter(tmp_path / "lora", make("comfy").decoded, 20)
    assert "The quantised weights keep" in command("verify", base, "--lora", lora).err


def test_verify_with_dequantize_fails_on_what_cannot_be_decoded(tmp_path, command):
    make("gptq").write(tmp_path)
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    assert command("verify", tmp_path).status == 0
    outcome = command("verify", tmp_path, "--dequantize")
    assert outcome.status == 1 and "'hqq'" in outcome.err


def test_convert_quantises_and_decodes_and_inspect_says_so(tmp_path, command):
    base = make("gptq").write(tmp_path / "base")
    assert command("convert", base, tmp_path / "fp8", "--quantize", "fp8").status == 0
    assert "compressed-tensors FP8 by channel" in command("inspect", tmp_path / "fp8").out
    assert command("convert", base, tmp_path / "floats", "--dequantize").status == 0
    assert_same(wl.load(tmp_path / "floats")[NAME], make("gptq").decoded)
    assert "Encoding" not in command("inspect", tmp_path / "floats").out


@pytest.mark.filterwarnings("default")
def test_warnings_name_flags_and_not_python_arguments(tmp_path, command):
    floats = write_file(tmp_path / "model.safetensors", {NAME: weight(200, 300)})
    codes = make("comfy").write(tmp_path / "codes")
    lora, _ = adapter(tmp_path / "lora", make("comfy").decoded, 20)
    for arguments, remedy in (
        (["load", floats, "--dtype", "float8_e4m3fn"], "Pass --quantize fp8 instead"),
        (["load", codes, "--lora", lora], "with --quantize."),
    ):
        assert remedy in command(*arguments).err
    report = json.loads(command("verify", codes, "--lora", lora, "--json").out)
    assert report["warnings"] and not any("=" in warning for warning in report["warnings"])


def test_every_message_that_names_a_recoding_option_has_a_form_with_its_flag():
    package = Path(wl.__file__).parent
    out_of_reach = ("engines", "live", "deferred")
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] in out_of_reach:
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                message = with_flags(str(node.value))
                assert not re.search("(quantize|lora|overwrite)=", message), path
