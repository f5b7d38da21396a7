import json
import re
import shutil

import pytest
import torch

from tests.support import layers, randn, write_file, write_shards


@pytest.fixture
def model(tmp_path):
    return write_shards(tmp_path / "model", layers(12))


@pytest.fixture
def adapter(tmp_path):
    def write(size=1.0, module="layers.1"):
        factors = {"lora_A": randn(2, 32) * size, "lora_B": randn(32, 2, seed=1)}
        tensors = {f"transformer.{module}.{name}.weight": t for name, t in factors.items()}
        return write_file(tmp_path / "style.safetensors", tensors)

    return write


def test_load_reports_the_bytes_the_speed_and_the_path(command, model, device):
    flags = "--prefix", "layers.1", "--prefix", "norm", "--dtype", "float32", "--io", "buffered"
    report = json.loads(command("load", model, *flags, "--device", device, "--json").out)
    size = 2 * (32 * 32 + 32 + 32)
    assert (report["tensors"], report["bytes"], report["output_bytes"]) == (3, size, 2 * size)
    assert (report["io"], report["device"]) == ({"buffered": size}, str(device))
    assert report["gb_per_second"] == pytest.approx(size / report["seconds"] / 1e9)
    outcome = command("load", model, "--io", "mmap")
    assert "GB/s" in outcome.out and "mapped" in outcome.out and not outcome.err


def test_inspect_folds_repeated_layers_but_not_one_that_differs(command, tmp_path):
    path = write_file(tmp_path / "m.safetensors", layers(12) | {"layers.5.bias": torch.ones(3)})
    lines = command("inspect", path).out.splitlines()
    assert sum("[0-4, 6-11]  x11" in line for line in lines) == 1
    assert sum("bias" in line for line in lines) == 2
    assert any("bias  float32 [3]" in line for line in lines)


def test_inspect_lists_each_tensor_as_json(command, model):
    report = json.loads(command("inspect", model, "--json").out)
    assert {t["name"]: tuple(t["shape"]) for t in report["tensors"]} == {
        n: t.shape for n, t in layers(12).items()
    }
    assert report["bytes"] == sum(tensor.nbytes for tensor in layers(12).values())
    assert len(report["files"]) == 2


def test_names_and_metadata_are_printed_as_text(command, tmp_path):
    nasty = "[bold red]x[/]\x1b[2J\n\u202e:smile:"
    path = write_file(
        tmp_path / "m.safetensors", {nasty: torch.tensor(float("nan"))}, {nasty: nasty}
    )
    for arguments in (["inspect"], ["verify"], ["load", "--prefix", "y"]):
        outcome = command(*arguments, path)
        printed = outcome.out + outcome.err
        assert "[bold red]x[" in printed and "\x1b" not in printed and "\u202e" not in printed


def test_inspect_describes_an_adapter(command, adapter):
    described = json.loads(command("inspect", adapter(), "--json").out)["adapter"]
    assert (described["targets"], described["ranks"]) == (["layers.1"], {"2": 1})
    assert "LoRA" in command("inspect", adapter()).out


def test_verify_says_whether_an_adapter_fits_and_what_rounding_loses(command, model, adapter):
    def loss(*flags):
        outcome = command("verify", model, "--json", "--lora", *flags)
        return json.loads(outcome.out)["lora"]["rounding_loss"], "Rounding" in outcome.err

    weight = layers(12)["layers.1.weight"].double()
    delta = 0.5 * randn(32, 2, seed=1).double() @ (randn(2, 32) * 1e-3).double()
    expected = ((weight + delta).bfloat16() - weight - delta).norm() / delta.norm()
    assert loss(f"{adapter(1e-3)}:0.5") == (pytest.approx(expected.item(), rel=1e-3), True)
    assert loss(adapter(1e-3), "--dtype", "float32") == (pytest.approx(0, abs=1e-3), False)
    assert "fits" in command("verify", model, "--lora", adapter()).out
    refused = command("verify", model, "--lora", adapter(module="blocks.9"))
    assert refused.status == 1 and "blocks.9" in refused.err


def test_verify_says_when_an_adapter_makes_a_weight_overflow(command, model, adapter):
    outcome = command("verify", model, "--lora", f"{adapter()}:1e9", "--dtype", "float16")
    assert "'layers.1.weight'" in outcome.err and "is not finite as float16" in outcome.err


def test_verify_checks_stored_checksums(command, tmp_path):
    torch.save({"w": torch.full((64,), 3.0)}, path := tmp_path / "model.pt")
    assert "match in 1 file" in command("verify", path).out
    path.write_bytes(path.read_bytes().replace(b"\0\0\x40\x40", b"\0\0\x40\x41", 1))
    outcome = command("verify", path)
    assert outcome.status == 1 and "model.pt" in outcome.err


def test_each_shards_hash_is_shown_and_checked(command, model, tmp_path):
    assert command("convert", model, tmp_path / "out", "--max-shard-size", "16kB").status == 0
    shards = sorted((tmp_path / "out").glob("*.safetensors"))
    assert command("inspect", tmp_path / "out").out.count("hash_sha256") == len(shards) > 1
    assert f"match in {len(shards)} file" in command("verify", tmp_path / "out").out
    content = shards[0].read_bytes()
    shards[0].write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    outcome = command("verify", tmp_path / "out")
    assert outcome.status == 1 and shards[0].name in outcome.err


@pytest.mark.parametrize(("rows", "warns"), [(999, True), (1000, False)])
def test_verify_warns_of_a_tokenizer_larger_than_the_embedding(
    command, tmp_path, samples, rows, warns
):
    shutil.copy(samples / "sentencepiece/test_model.model", tmp_path / "tokenizer.model")
    write_file(tmp_path / "model.safetensors", {"model.embed_tokens.weight": torch.ones(rows, 2)})
    outcome = command("verify", tmp_path)
    assert outcome.status == 0 and ("1,000 pieces" in outcome.err) == warns


def test_doctor_reports_the_machine(command, model, device):
    report = json.loads(command("doctor", model, "--json").out)
    assert report["simd"][-1] == "portable" and report["direct_io"]["path"] == str(model)
    assert len(report["gpus"]) == torch.cuda.device_count()
    printed = command("doctor", model).out
    assert all(label in printed for label in ("Huge pages", "Direct I/O", "SIMD"))
    assert ("PCIe" in printed) == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["load", "--io", "fast"], "io must be"),
        (["load", "--dtype", "f17"], "not a dtype"),
        (["load", "--device", "cuda:99"], "no device"),
        (["load", "--prefix", "layer"], "nearest"),
        (["load", "--lora", "./absent"], "absent"),
        (["load", "--lora", "./a:0,5"], "as in 0.5"),
        (["load", "--lora", "./a", "--lora", "././a/"], "twice"),
        (["load", "--nope"], "nope"),
        (["verify", "--dtype", "f16"], "--lora"),
    ],
)
def test_a_users_error_is_one_message_and_status_1(command, model, arguments, cause):
    outcome = command(*arguments, model)
    assert (outcome.status, outcome.out) == (1, "")
    assert cause in outcome.err and "Traceback" not in outcome.err


def test_a_remedy_names_flags_and_not_python_arguments(command, model, tmp_path, monkeypatch):
    torch.save({"w": torch.eye(2).to_sparse()}, sparse := tmp_path / "sparse.pt")
    errors = [command("load", sparse).err, command("convert", sparse, model).err]
    errors.append(command("load", model, "--device", "xpu:99").err)
    errors.append(command("convert", model, write_file(tmp_path / "o.safetensors", {})).err)
    monkeypatch.setattr("weight_loader.devices.host.available_memory", lambda: 1)
    errors.append(command("load", model).err)
    flags = "--prefix", "--prefix", "--device cpu", "--force", "--io mmap"
    for error, flag in zip(errors, flags, strict=True):
        assert flag in error and not re.search(r"\w=|stream\(", error)


@pytest.mark.parametrize("name", ["load", "inspect", "verify"])
def test_a_broken_checkpoint_is_one_line(command, model, name):
    (model / "model-00002-of-00002.safetensors").write_bytes(b"<html>")
    outcome = command(name, model)
    assert outcome.status == 1 and len(outcome.err.splitlines()) == 1 and "00002" in outcome.err
