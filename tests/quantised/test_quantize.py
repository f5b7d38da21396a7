import json

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import FP8, NAME, adapter, in_blocks, make, weight
from tests.support import assert_same, randn, write_file
from weight_loader import _core


def by_channel(values, dtype=torch.bfloat16):
    scales = (values.float().abs().amax(1, keepdim=True) / 448).to(dtype)
    scales[scales == 0] = torch.finfo(dtype).eps
    return (values.float() / scales.float()).clamp(-448, 448).to(FP8), scales


REFERENCES = {"fp8": (by_channel, "_scale"), "fp8-block": (in_blocks, "_scale_inv")}


def expected_of(values, target):
    reference, suffix = REFERENCES[target]
    return dict(zip((NAME, NAME + suffix), reference(values), strict=True))


def awkward():
    """With edge blocks, a block of zeros, and values all the way down to e4m3's subnormals."""
    values = weight(260, 300) * 2.0 ** -torch.arange(300).remainder(22)
    values[128:256] = 0
    return values.bfloat16()


@pytest.mark.parametrize("target", REFERENCES)
def test_codes_and_scales_are_the_references_whatever_the_staging(target, tmp_path, device):
    path = write_file(tmp_path / "m.safetensors", {NAME: awkward()})
    for options in ({}, {"staging_bytes": 1 << 16, "threads": 3}):
        loaded = wl.load(path, quantize=target, device=device, **options)
        assert_same(loaded, expected_of(awkward(), target))


@pytest.mark.parametrize("level", _core.simd_levels())
def test_every_simd_level_rounds_every_bfloat16_as_torch_does(level):
    every = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    values = every[every.abs() <= 448][None]
    _core.use_simd_level(level)
    try:
        assert_same(wl.load({NAME: values}, quantize="fp8")[NAME], values.to(FP8))
        loaded = wl.load({NAME: awkward()}, quantize="fp8-block")
    finally:
        _core.use_simd_level(_core.simd_levels()[0])
    assert_same(loaded, expected_of(awkward(), "fp8-block"))


def test_the_scales_by_channel_are_compressed_tensors_own():
    made = make("FP8_DYNAMIC")
    loaded = wl.load({NAME: made.original}, quantize="fp8")
    assert_same(loaded[NAME + "_scale"], made.tensors["weight_scale"])


@pytest.mark.parametrize("target", REFERENCES)
def test_a_slice_is_that_part_of_the_whole_result(target, tmp_path):
    path = write_file(tmp_path / "m.safetensors", {NAME: weight(260, 300)})
    whole = wl.load(path, quantize=target)
    slices = dict(zip(whole, [(slice(100, 200), slice(140, 290, 3)), (slice(1, 2),)], strict=True))
    cut = {name: whole[name][part] for name, part in slices.items()}
    assert_same(wl.load(path, quantize=target, slices=slices), cut)
    for name in whole:
        assert_same(wl.load(path, quantize=target, names=name), {name: whole[name]})


@pytest.mark.parametrize("target", REFERENCES)
def test_an_adapter_is_added_in_fp32_and_rounded_once(target, tmp_path):
    base = {NAME: weight(260, 300)}
    lora, _ = adapter(tmp_path, base[NAME])
    total = wl.load(base, lora=lora, dtype=torch.float32)[NAME]
    assert_same(wl.load(base, lora=lora, quantize=target), expected_of(total, target))


def test_a_quantised_checkpoint_is_decoded_first(tmp_path):
    exact = wl.load(make("gptq").write(tmp_path), dequantize=True, dtype=torch.float32)[NAME]
    loaded = wl.load(tmp_path, quantize="fp8-block", prefix="layer.proj")
    assert_same(loaded, expected_of(exact, "fp8-block"))


def test_embeddings_the_head_norms_and_routers_stay():
    kept = ["model.embed_tokens", "lm_head", "mlp.gate", "mlp.router", "mlp.shared_expert_gate"]
    stored = {f"{name}.weight": randn(8, 8) for name in (*kept, "mlp.gate_proj")}
    loaded = wl.load(stored | {"norm.weight": randn(8)}, quantize="fp8")
    assert [name for name, t in loaded.items() if t.dtype is FP8] == ["mlp.gate_proj.weight"]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(bad, device):
    values = weight(4, 40)
    values[2, 37] = bad
    with pytest.raises(wl.CheckpointError, match="NaN or infinity"):
        wl.load({NAME: values}, quantize="fp8", device=device)


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="fp8-block"):
        wl.load({NAME: weight()}, quantize="int4")


@pytest.mark.parametrize("target", REFERENCES)
def test_transformers_opens_what_convert_writes_and_the_reverse(target, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(tmp_path / "base")
    wl.convert(tmp_path / "base", tmp_path / "fp8", quantize=target)
    wl.convert(tmp_path / "fp8", tmp_path / "back", dequantize=True)
    assert "quantization_config" not in json.loads((tmp_path / "back/config.json").read_text())
    assert wl.open(tmp_path / "back").keys() == wl.open(tmp_path / "base").keys()
    tokens = torch.arange(16)[None]
    expected = model(tokens).logits.float()
    for folder in ("fp8", "back"):
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert 0 < (opened(tokens).logits.float() - expected).norm() < 0.1 * expected.norm()


def test_a_layer_that_the_architecture_stores_transposed_is_not_quantised(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    with pytest.raises(wl.MismatchError, match="no linear layer"):
        wl.load(tmp_path, quantize="fp8")
