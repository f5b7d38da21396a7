"""Our loader against vLLM's default one, parameter by parameter, in either build of vLLM."""

import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.engines.vllm import layouts
from tests.engines.vllm.building import (
    DEVICE,
    LOADERS,
    compare,
    config_of,
    configured,
    sending_only_its_parameters,
    state_of,
    zeroed_model,
)
from tests.engines.vllm.tiny import write_model
from tests.support import ON_DOUBLE, ROOT, assert_same
from weight_loader.engines.serving.rank import rank_of

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "phi3": {},
    "gemma3_text": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 32, "n_groups": 2, "state_size": 16},
}

official = pytest.mark.skipif(not ON_DOUBLE, reason="make test-vllm-official")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind, settings in ARCHITECTURES.items():
        model = write_model(root / kind, kind, **settings)
        if ON_DOUBLE:  # a GPU casts for itself, so it would be sent twice its parameters' bytes
            model.bfloat16().save_pretrained(root / kind)
    return root


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_gets_the_default_loaders_parameters(models, store, kind):
    compare(models / kind, store)


def test_two_ranks_get_them_too_and_read_each_byte_once(models, tmp_path):
    script = [sys.executable, "-m", "tests.engines.vllm.building"]
    folders = [models / kind for kind in ARCHITECTURES]
    if ON_DOUBLE:  # vLLM transposes each of its experts
        folders.append(layouts.write(tmp_path / "moe_int4", "moe", "packed_int4"))
    ranks = [subprocess.Popen([*script, r, tmp_path / "store", *folders], cwd=ROOT) for r in "01"]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@official
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_a_quantised_layout_gets_the_default_loaders_parameters(tmp_path, store, kind, layout):
    compare(layouts.write(tmp_path, kind, layout), store, around=sending_only_its_parameters)


@official
@pytest.mark.parametrize(
    ("kind", "layout", "lacking", "named"),
    [
        ("moe", "gptq", "1.mlp.experts.2.up_proj.qweight", "w13_"),
        ("moe", "gptq", "1.mlp.experts.2.up_proj.scales", "w13_"),
        ("moe", "modelopt_w4a16", "0.mlp.experts.0.down_proj.weight", "w2_weight"),
        ("llama", "modelopt_w4a16", "0.self_attn.k_proj.weight", "qkv_proj.weight"),
        ("llama", "modelopt_w4a16", "0.self_attn.o_proj.weight_scale", "o_proj.weight_scale"),
        ("llama", "modelopt_fp8", "0.self_attn.o_proj.input_scale", "o_proj.input_scale"),
        ("llama", "awq", "0.self_attn.k_proj.qzeros", "qkv_proj.qzeros"),
        ("llama", "block_fp8", "1.mlp.up_proj.weight_scale_inv", "gate_up_proj.weight_scale_inv"),
        ("llama", "awq", "0.input_layernorm.weight", "input_layernorm"),
    ],
)
def test_a_quantised_checkpoint_that_lacks_a_weight_stops_the_start(
    tmp_path, store, kind, layout, lacking, named
):
    tensors = load_file(path := layouts.write(tmp_path, kind, layout) / "model.safetensors")
    del tensors[f"model.layers.{lacking}"]
    save_file(tensors, path)
    config = config_of(tmp_path, "weight_loader")
    with (
        configured(config, store) as loader,
        pytest.raises((wl.MismatchError, ValueError), match=named),
    ):
        loader.load_weights(zeroed_model(loader, config), config.model_config)


@official
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_whole_start_equals_the_default_loaders(tmp_path, store, quantization, monkeypatch):
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", layouts.scaled_fp8_quant)
    layouts.write(tmp_path, "llama", "bf16")
    states = []
    for load_format in LOADERS:
        config = config_of(tmp_path, load_format, quantization=quantization)
        with configured(config, store) as loader:
            states.append(state_of(model := loader.load_model(config, config.model_config)))
    assert_same(states[1], states[0])
    if quantization is None:
        stored = load_file(tmp_path / "model.safetensors")
        rank_of(model).placement.check(stored, ())
        [views] = rank_of(model).placement.views()
        assert_same(views.tensors, stored)
        assert {view.device for view in views.tensors.values()} == {DEVICE}
