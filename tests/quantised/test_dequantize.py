import json
from dataclasses import replace

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import FP8, MAKERS, NAME, adapter, make
from tests.support import assert_same, randn
from weight_loader import _core

CUT = (slice(3, 45, 2), slice(17, 61))


@pytest.mark.parametrize("kind", MAKERS)
def test_each_layout_decodes_to_its_librarys_bits_whole_and_in_slices(kind, tmp_path, device):
    made = make(kind)
    with wl.open(made.write(tmp_path)) as ckpt:
        loaded = ckpt.load(dequantize=True, device=device)
        assert loaded.keys() == {made.name, "layer.norm.weight"}
        assert_same(loaded[made.name], made.decoded)
        for part in ((..., *CUT), (..., slice(32, None), slice(32, None))):
            options = {"slices": {made.name: part}, "staging_bytes": 1 << 16, "device": device}
            assert_same(ckpt.load(dequantize=True, **options)[made.name], made.decoded[part])


@pytest.mark.parametrize("kind", ["edge blocks", "W4A16_ASYM", "gptq g_idx", "nf4 across rows"])
def test_tensors_in_memory_and_in_torchs_format_decode_alike(kind, tmp_path):
    made = make(kind)
    stored = wl.load(made.write(tmp_path))
    assert_same(wl.load(tmp_path, overlays=[stored], dequantize=True)[NAME], made.decoded)
    (tmp_path / "model.safetensors").unlink()
    turned = {n: t.mT.contiguous().mT if t.dim() == 2 else t for n, t in stored.items()}
    torch.save(turned, tmp_path / "pytorch_model.bin")
    part = wl.load(tmp_path, dequantize=True, slices={NAME: CUT})[NAME]
    assert_same(part, made.decoded[CUT])


@pytest.mark.parametrize("level", _core.simd_levels())
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_every_fp8_code_decodes_at_every_simd_level(level, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(3)[:-3].view(3, 255).view(FP8)
    scales = torch.tensor([[0.37], [1e-41], [-3.0]])
    _core.use_simd_level(level)
    try:
        loaded = wl.load(
            {"a.weight": codes, "a.weight_scale": scales}, dequantize=True, dtype=dtype
        )
    finally:
        _core.use_simd_level(_core.simd_levels()[0])
    assert_same(loaded, {"a.weight": (codes.float() * scales).to(dtype)}, any_nan=True)


@pytest.mark.parametrize("kind", ["block", "W4A16", "gptq g_idx"])
def test_an_adapter_is_added_to_the_exact_decoded_weight(kind, tmp_path, device):
    made = make(kind)
    lora, _ = adapter(tmp_path / "lora", made.decoded, 0.1)
    exact = wl.load(made.write(tmp_path / "base"), dequantize=True, dtype=torch.float32)
    expected = wl.load(exact, lora=lora, dtype=made.decoded.dtype)[NAME][CUT]
    options = {"dequantize": True, "lora": lora, "slices": {NAME: CUT}, "device": device}
    loaded = wl.load(tmp_path / "base", **options)[NAME].cpu()
    torch.testing.assert_close(loaded, expected, atol=0, rtol=2**-7 * (device.type != "cpu"))


@pytest.mark.parametrize("kind", ["block", "NVFP4A16", "gptq"])
def test_the_plan_counts_the_bytes_that_are_read(kind, tmp_path):
    from weight_loader.plan.options import parse_options

    with wl.open(make(kind).write(tmp_path)) as ckpt:
        whole = ckpt.plan(dequantize=True).read_bytes
        assert whole == sum(info.nbytes for info in ckpt.values())
        given = {"dequantize": True, "slices": {NAME: (slice(0, 32),)}, "io": "buffered"}
        options = parse_options(None, given)
        ckpt._executor.load(ckpt._moves(options), options)
        assert ckpt.plan(**given).read_bytes == options.tally.buffered < whole


def test_a_module_is_filled_and_a_stream_yields_decoded_weights(tmp_path, device):
    made = make("edge blocks")
    views = {NAME: torch.zeros(300, 200, dtype=torch.bfloat16, device=device).T}
    with wl.open(made.write(tmp_path)) as ckpt:
        ckpt.load_into(views, names=NAME, dequantize=True)
        assert_same(views[NAME], made.decoded)
        assert_same(dict(ckpt.stream(dequantize=True, io="mmap"))[NAME], made.decoded)


def test_a_value_too_large_for_float16_is_reported(device):
    stored = {"a.weight": torch.full((2, 2), 448.0).to(FP8), "a.weight_scale": torch.tensor(1e3)}
    with pytest.warns(wl.CastOverflowWarning):
        wl.load(stored, dequantize=True, dtype="float16", device=device)


def test_an_unquantised_checkpoint_loads_as_it_is():
    stored = {"a.weight": randn(4, 4)}
    assert_same(wl.load(stored, dequantize=True), stored)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"weight_scale_inv.*\[4, 4\]"),
        ({"quant_method": "fp8", "weight_block_size": [0, "x"]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", "config_groups": 3}, "malformed"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotations"),
        ({"quant_method": "gptq", "bits": 4}, "no known layout"),
    ],
)
def test_an_unknown_encoding_loads_as_stored_and_is_refused_by_name(config, message, tmp_path):
    made = replace(make("block"), config=config)
    assert_same(wl.load(made.write(tmp_path / "base"))[NAME], made.tensors["weight"])
    with pytest.raises(wl.CheckpointError, match=message):
        wl.load(tmp_path / "base", dequantize=True)
    with pytest.raises(wl.AdapterError, match=message):
        wl.load(tmp_path / "base", lora=adapter(tmp_path / "lora", made.decoded)[0])


def test_a_group_that_has_no_scale_is_refused(tmp_path):
    made = make("gptq")
    replace(made, tensors=made.tensors | {"g_idx": made.tensors["g_idx"] + 1}).write(tmp_path)
    with pytest.raises(wl.CheckpointError, match="g_idx"):
        wl.load(tmp_path, dequantize=True)


def test_inspect_names_the_encoding(tmp_path, capsys):
    from weight_loader.cli.inspect import command

    command(str(make("gptq").write(tmp_path)), as_json=True)
    assert json.loads(capsys.readouterr().out)["encodings"] == {"GPTQ int4 in groups of 64": 1}


def test_what_is_past_a_limit_is_refused(tmp_path):
    groups = {str(n): {"weights": {"group_size": n + 1}} for n in range(65)}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    with pytest.raises(wl.CheckpointError, match="more than 64"):
        wl.load(replace(make("gptq"), config=config).write(tmp_path), dequantize=True)
    (make("gptq").write(tmp_path) / "recipe.yaml").write_bytes(bytes(10**7 + 1))
    with pytest.raises(wl.CheckpointError, match=r"recipe\.yaml.*10 MB"):
        wl.load(tmp_path, dequantize=True)


def test_a_block_far_larger_than_its_weight_costs_nothing(tmp_path):
    made = make("comfy")
    config = {"quant_method": "fp8", "weight_block_size": [2**30, 2**30]}
    base = replace(made, config=config).write(tmp_path / "base")
    assert_same(wl.load(base, dequantize=True)[NAME], made.decoded)
    lora, _ = adapter(tmp_path / "lora", made.decoded, 0)
    assert_same(wl.load(base, lora=lora), wl.load(base))


def test_awq_is_read_as_compressed_tensors_converter_reads_it(tmp_path):
    module = pytest.importorskip("compressed_tensors.entrypoints.convert.converters.autoawq")
    made = make("awq")
    converter = module.AutoAWQConverter.from_autoawq_config(made.config)
    tensors = converter.process({f"proj.{k}": v.contiguous() for k, v in made.tensors.items()})
    tensors = {name.removeprefix("proj."): tensor for name, tensor in tensors.items()}
    config = converter.update_config(None).model_dump(mode="json")
    converted = replace(made, config=config, tensors=tensors).write(tmp_path / "converted")
    expected = wl.load(converted, dequantize=True)
    assert_same(wl.load(made.write(tmp_path / "awq"), dequantize=True), expected)
