"""Quantised models in transformers, judged by what they compute."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.support import assert_same

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("compressed_tensors")

TOKENS = torch.arange(12)[None]
opened = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def to_int4(source, folder):
    """By compressed-tensors' own code."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, tensors = preset_name_to_scheme("W4A16", ["Linear"]), {}
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    for name, weight in load_file(source / "model.safetensors").items():
        if "_proj" not in name:
            tensors[name] = weight
            continue
        groups = weight.view(len(weight), -1, 128)
        scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
        stored = compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
        tensors |= {name.removesuffix("weight") + leaf: t for leaf, t in stored.items()}
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"all": scheme.model_dump(mode="json")},
        "ignore": ["lm_head"],
    }
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    for age in ("old", "new"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(floats := root / age)
        to_int4(floats, root / f"{age}-int4")
        for target in ("fp8", "fp8-block"):
            wl.convert(floats, root / f"{age}-{target}", quantize=target)
    lora = peft.LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(opened(root / "old"), lora).save_pretrained(root / "adapter")
    return root


def merged(model, adapter):
    """PEFT's fp32 merge into the floats that the model computes with."""
    plain = transformers.LlamaForCausalLM(model.config)
    logits(model)
    assert not plain.load_state_dict(model.state_dict(), strict=False).missing_keys
    return peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload().state_dict()


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_swapper_made_before_the_first_forward_pass_changes_what_runs(root, kind, has_base):
    old, new, lora = root / f"old-{kind}", root / f"new-{kind}", root / "adapter"
    model = opened(old)
    swapper = wl.LoraSwapper(model, old if has_base else None)
    swapper.add("a", lora)
    for folder in (old, new):
        with swapper.use("a"):
            tuned = logits(model)
            for name, expected in merged(opened(folder), lora).items():
                found = model.state_dict()[name]
                torch.testing.assert_close(found, expected.bfloat16(), rtol=2**-7, atol=2e-4)
        with swapper.use(None):
            assert torch.equal(logits(model), logits(opened(folder)))
            assert not torch.equal(logits(model), tuned)
        swapper.update(new)


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("old", {"quantize": "fp8"}),
        ("old", {"quantize": "fp8-block"}),
        ("old-int4", {"quantize": "fp8"}),
        ("old-fp8", {"dequantize": True}),
        ("old-int4", {"dequantize": True}),
        ("old-fp8", {}),
        ("old-fp8-block", {}),
        ("old-int4", {}),
    ],
)
def test_from_pretrained_gives_what_transformers_makes_of_a_conversion(
    root, source, options, has_adapter, tmp_path
):
    options = options | ({"lora": root / "adapter"} if has_adapter else {})
    wl.convert(root / source, tmp_path / "out", **options)
    model, expected = wl.from_pretrained(root / source, **options), opened(tmp_path / "out")
    assert_same(model.state_dict(), expected.state_dict())
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("options", [{}, {"dequantize": True}, {"quantize": "fp8"}])
def test_from_pretrained_refuses_an_adapter_on_rescaled_weights(root, options, tmp_path):
    wl.convert(root / "old-int4", tmp_path / "awq")
    recipe = "stage:\n  modifiers:\n    AWQModifier:\n      duo_scaling: true\n"
    (tmp_path / "awq/recipe.yaml").write_text(recipe)
    with pytest.raises(wl.AdapterError, match="rescaled"):
        wl.from_pretrained(tmp_path / "awq", lora=root / "adapter", **options)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_filling_floats_from_codes_names_the_remedy(root, kind):
    with pytest.raises(wl.MismatchError, match="dequantize=True"):
        wl.open(root / f"old-{kind}").load_into(opened(root / "new"))


def test_updating_packed_codes_from_floats_names_the_remedy(root):
    swapper = wl.LoraSwapper(wl.load(root / "old-int4"), root / "old-int4")
    with pytest.raises(wl.MismatchError, match="quantise the source in the same way"):
        swapper.update(root / "new")
