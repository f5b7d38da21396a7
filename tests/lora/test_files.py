"""Dialects, and what is refused as an adapter is opened."""

import json
import shutil

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same, randn, write_file
from weight_loader.lora import is_adapter
from weight_loader.lora.config import parse_config
from weight_loader.sources import resolve

A, BASE = factors(), state(Net())


def respelled(prefix, down, up, extra=None):
    tensors = {
        prefix + name.replace("lora_A", down).replace("lora_B", up): tensor.half()
        for name, tensor in A.items()
    }
    return tensors | {f"{prefix}{m}.alpha": torch.tensor(extra) for m in ("up", "down") if extra}


@pytest.mark.parametrize("base_prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize(
    ("tensors", "config", "scale"),
    [
        (respelled("lora_unet_", "lora_down", "lora_up", 1.0), None, 0.5),
        (respelled("lora_unet_", "lora_down", "lora_up", 8), None, 4),
        (respelled("lora_unet_", "lora_down", "lora_up"), None, 1),
        (respelled("transformer.", "lora_A", "lora_B"), None, 1),
        (respelled("transformer.", "lora_A", "lora_B"), {"r": 2, "lora_alpha": 8}, 4),
        (respelled("unet.", "lora.down", "lora.up"), None, 1),
        (respelled("diffusion_model.", "lora_A", "lora_B", 4.0), None, 2),
        (respelled("diffusion_model.", "lora_down", "lora_up"), None, 1),
        (respelled("", "lora_A.default", "lora_B.default"), None, 1),
    ],
)
def test_each_single_file_dialect_gives_the_same_maths(
    tmp_path, tensors, config, scale, base_prefix
):
    fields = {f"transformer.{key}": value for key, value in (config or {}).items()}
    metadata = {"lora_adapter_metadata": json.dumps(fields)} if config else None
    adapter = write_file(tmp_path / "style.safetensors", tensors, metadata)
    base = write_file(tmp_path / "base.safetensors", {base_prefix + n: t for n, t in BASE.items()})
    loaded = wl.load(base, lora=adapter, rename=lambda name: name.removeprefix(base_prefix))
    assert_same(loaded, fused(BASE, (A, 1), scale=scale))
    assert is_adapter(resolve(adapter)) and not is_adapter(resolve(base))


def test_kohyas_underscores_are_read_from_the_models_own_names(tmp_path):
    names = ["double_blocks.0.img_attn_qkv", "double_blocks.0.img_mod.linear", "single_blocks.1.fc"]
    base = {f"{name}.weight": torch.zeros(6, 4, 1, 1) for name in names}
    tensors, expected = {}, {}
    for rank, name in enumerate(names, 1):
        down, up = randn(rank, 4).round(), randn(6, rank).round()
        key = "lora_unet_" + name.replace(".", "_")
        tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        expected[f"{name}.weight"] = (up @ down + 0).view(6, 4, 1, 1)
    metadata = {"modelspec.title": "Ink", "ss_network_module": "networks.lora"}
    adapter = wl.open_adapter(write_file(tmp_path / "ink.safetensors", tensors, metadata))
    assert (adapter.metadata, adapter._title) == (metadata, "Ink")
    torch.testing.assert_close(
        wl.load(write_file(tmp_path / "base.safetensors", base), lora=adapter), expected
    )
    base["single.blocks_1.fc.weight"] = torch.zeros(6, 4)
    with pytest.raises(wl.AdapterError, match="could be any of"):
        wl.load(write_file(tmp_path / "base.safetensors", base), lora=adapter)


def test_a_peft_adapter_opens_by_its_folder_or_either_file(tmp_path):
    folder = write_peft(tmp_path / "sql", A)
    base = write_file(tmp_path / "base.safetensors", BASE)
    for source in (folder, *folder.iterdir()):
        adapter = wl.open_adapter(source)
        assert (adapter.targets, adapter._title) == (["down", "up"], "sql")
        assert is_adapter(resolve(source))
        assert_same(wl.load(base, lora=adapter), fused(BASE, (A, 1)))
    (folder / "adapter_config.json").unlink()
    with pytest.raises(wl.AdapterError, match=r"without its adapter_config\.json"):
        wl.open_adapter(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("init_lora_weights", init) for init in ("pissa_niter_4", "OLoRA", "corda", "astra")),
        *(("init_lora_weights", init) for init in ("loftq", "lora_ga", "tomorrows")),
        ("layer_replication", [[0, 1]]),
        ("alora_invocation_tokens", [1]),
        ("arrow_config", {"top_k": 3}),
        ("use_qalora", True),
        ("kasa_config", {}),
        ("use_bdlora", {"nblocks": 2}),
        ("use_tomorrows_variant", True),
        ("tomorrows_config", {}),
        ("peft_type", "IA3"),
        *(("r", rank) for rank in (0, 2.5, "2", None)),
        *(("lora_alpha", alpha) for alpha in (float("nan"), "4", None)),
        ("use_rslora", "false"),
        ("rank_pattern", {"(": 2}),
        ("use_dora", True),
        ("lora_bias", True),
        ("trainable_token_indices", [1]),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_its_field(tmp_path, field, value):
    with pytest.raises(wl.AdapterError, match=rf"\b{field}\b"):
        wl.open_adapter(write_peft(tmp_path, A, **{field: value}))


def test_unknown_fields_that_are_unset_are_harmless(tmp_path):
    adapter = wl.open_adapter(write_peft(tmp_path, A, new=None, newer=False, newest=[]))
    assert adapter.targets == ["down", "up"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"up.lora_B.weight": None}, "'up'.*one pair"),
        ({"up.lora_B.weight": randn(32, 3)}, "'up'.*share no rank"),
        ({"up.lora_B.weight": randn(32)}, "'up'.*share no rank"),
        (factors(("up",), rank=4), "'up'.*rank 4.*rank 2"),
        ({"up.lora_A.weight": torch.full((2, 16), torch.nan)}, r"up\.lora_A.*NaN"),
        ({"up.lora_A.weight": torch.full((2, 16), torch.inf).half()}, r"up\.lora_A.*infinity"),
        ({"up.lora_A.weight": torch.ones(2, 16, dtype=torch.int8)}, "must be a float"),
        ({"square.weight": randn(16, 16)}, r"nothing would use.*square\.weight"),
        ({"square.bias": randn(16)}, r"nothing would use.*square\.bias"),
        ({"up.lora_E": randn(2)}, "nothing would use.*lora_E"),
        ({"up.dora_scale": randn(32)}, "LyCORIS"),
        ({"up.lora_magnitude_vector": randn(32)}, "use_dora is false"),
        (dict.fromkeys(A), "not a LoRA adapter"),
    ],
)
def test_broken_tensors_are_refused_by_name(tmp_path, changes, cause):
    tensors = {name: tensor for name, tensor in (A | changes).items() if tensor is not None}
    with pytest.raises(wl.AdapterError, match=cause):
        wl.open_adapter(write_peft(tmp_path, tensors))


def test_what_is_no_adapter_is_an_adapter_error(tmp_path):
    with pytest.raises(wl.AdapterError, match="absent does not exist"):
        wl.open_adapter(tmp_path / "absent")
    with pytest.raises(wl.AdapterError, match="no adapter weights"):
        wl.open_adapter(tmp_path)
    with pytest.raises(wl.AdapterError, match="not a LoRA adapter"):
        wl.open_adapter(write_file(tmp_path / "model.safetensors", BASE))
    weights = write_peft(tmp_path, A) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(wl.AdapterError, match="cut short"):
        wl.open_adapter(tmp_path)


def test_an_untrained_adapter_is_not_silent(tmp_path):
    zeros = {name: tensor * ("lora_A" in name) for name, tensor in A.items()}
    with pytest.warns(UserWarning, match="changes nothing"):
        wl.open_adapter(write_peft(tmp_path, zeros))


def test_every_sample_config_scales_as_peft_does(samples):
    peft = pytest.importorskip("peft")
    files = sorted(samples.glob("lora/*/adapter_config.json"))
    assert files
    for file in files:
        ours = parse_config(json.loads(file.read_text()), str(file))
        theirs = peft.LoraConfig.from_pretrained(file.parent)
        for name in ["layer", *theirs.rank_pattern]:
            rank = theirs.rank_pattern.get(name, theirs.r)
            alpha = theirs.alpha_pattern.get(name, theirs.lora_alpha)
            assert ours.scale_of(name) == alpha / (rank**0.5 if theirs.use_rslora else rank)
        assert ours.use_dora == theirs.use_dora


@pytest.mark.parametrize("name", ["early_2023", "embedding_conv1d", "modules_to_save"])
def test_samples_from_old_versions_of_peft_fuse(samples, tmp_path, name):
    folder = shutil.copytree(
        samples / "lora" / name, tmp_path / name, copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    config = json.loads((folder / "adapter_config.json").read_text())
    saved = torch.load(folder / "adapter_model.bin", "cpu", weights_only=True)
    saved = {key.removeprefix("base_model.model."): t.float() for key, t in saved.items()}
    expected = {key: tensor for key, tensor in saved.items() if "lora_" not in key}
    for key, down in saved.items():
        if "lora_A" in key or "lora_embedding_A" in key:
            delta = saved[key.replace("_A", "_B")] @ down * config["lora_alpha"] / config["r"]
            expected[key.split("lora_")[0] + "weight"] = (
                delta.T if config["fan_in_fan_out"] else delta
            )
    zeros = {key: torch.zeros(tensor.shape) for key, tensor in expected.items()}
    loaded = wl.load(write_file(tmp_path / "base.safetensors", zeros), lora=folder)
    torch.testing.assert_close(loaded, expected)
