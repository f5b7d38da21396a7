"""Adapters in layers that official vLLM quantises or repacks, on the CUDA double.

The right answer is what vLLM's default loader makes of a checkpoint that has the adapter in it.
"""

import pytest
import torch

import weight_loader as wl
from tests.engines.vllm import layouts
from tests.engines.vllm.building import config_of, configured, state_of
from tests.lora.handmade import write_peft
from tests.support import ON_DOUBLE, assert_same, randn
from weight_loader.engines.serving import protocol
from weight_loader.engines.serving.rank import rank_of
from weight_loader.engines.serving.swaps import Swaps
from weight_loader.engines.vllm.reload import reloader

pytestmark = [
    pytest.mark.skipif(not ON_DOUBLE, reason="make test-vllm-official"),
    pytest.mark.filterwarnings("ignore:The adapter takes"),
]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The double runs none of vLLM's own. These keep every code, and the real results' shapes."""

    def scaled_fp8_quant(values, scale=None, **_):
        scale = values.abs().max().float().reshape(1) / 448 if scale is None else scale
        return (values.float() / scale).clamp(-448, 448).to(layouts.FP8), scale

    def gptq_marlin_repack(b_q_weight, *_, **__):
        return b_q_weight.flip(0).reshape(len(b_q_weight) // 2, -1)

    def machete_prepack_B(words, *_, **__):
        return words.flip(0)

    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")  # it compiles and runs kernels as it loads
    for kernel in (scaled_fp8_quant, gptq_marlin_repack, machete_prepack_B):
        monkeypatch.setattr(f"vllm._custom_ops.{kernel.__name__}", kernel)
    with torch.compiler.set_stance(
        "force_eager"
    ):  # vLLM may have chosen DeepGEMM for an earlier test
        yield


def write_adapter(folder, kind, seed=0, experts=True):
    """Of k_proj without q and v, and of one expert among several."""
    mlp = "mlp.experts.2" if kind == "moe" else "mlp"
    shapes = {"0.self_attn.k_proj": (layouts.HIDDEN, layouts.HIDDEN)}
    if experts:
        shapes[f"1.{mlp}.up_proj"] = layouts.INNER, layouts.HIDDEN
        shapes[f"1.{mlp}.down_proj"] = layouts.HIDDEN, layouts.INNER
    tensors = {}
    for module, (rows, columns) in shapes.items():
        tensors[f"model.layers.{module}.lora_A.weight"] = randn(2, columns, seed=seed) / 20
        tensors[f"model.layers.{module}.lora_B.weight"] = randn(rows, 2, seed=seed + 1) / 20
    return write_peft(folder, tensors)


def started(folder, store, load_format="auto", **settings):
    config = config_of(folder, load_format, **settings)
    with configured(config, store) as loader:
        return state_of(loader.load_model(config, config.model_config))


def with_adapter(base, adapter, store, **settings):
    wl.convert(base, merged := adapter.with_name(f"{adapter.name}-merged"), lora=adapter)
    return started(merged, store, **settings)


def swapper(config, model):
    swaps = Swaps(reloader(model, config, rank_of(model)))

    def call(step, *arguments):
        try:
            return [{"result": getattr(swaps, step)(*arguments)}]
        except wl.WeightLoaderError as error:
            return [{"error": type(error).__name__, "message": str(error)}]

    def swap(adapter):
        protocol.swap(call, torch.no_grad, [("a", str(adapter), 1.0)] if adapter else [])
        assert rank_of(model).active == ({"a": 1} if adapter else {})
        return state_of(model)

    return swap


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}


def differ(first, second):
    bits = [[t.reshape(-1).view(torch.uint8) for t in s.values()] for s in (first, second)]
    return not all(map(torch.equal, *bits))


@pytest.mark.parametrize(
    ("kind", "layout", "quantization"),
    [
        ("llama", "block_fp8", None),
        ("moe", "block_fp8", None),
        ("llama", "channel_fp8", None),
        ("moe", "channel_fp8", None),
        ("llama", "modelopt_fp8", None),
        ("llama", "packed_int4", None),
        ("llama", "gptq", None),
        ("llama", "bf16", "fp8"),
        ("moe", "bf16", "fp8"),
        ("moe", "bf16", None),
    ],
)
def test_an_adapter_goes_in_and_out_at_the_same_addresses(
    kind, layout, quantization, tmp_path, store
):
    base, settings = layouts.write(tmp_path / "base", kind, layout), {"quantization": quantization}
    adapter = write_adapter(tmp_path / "a", kind)
    plain, fused = started(base, store, **settings), with_adapter(base, adapter, store, **settings)
    assert differ(plain, fused)
    extra = {"lora": str(adapter), "keep": "host"}
    config = config_of(base, "weight_loader", model_loader_extra_config=extra, **settings)
    with configured(config, store) as loader:
        model = loader.load_model(config, config.model_config)
        assert_same(state_of(model), fused)
        swap, before = swapper(config, model), addresses(model)
        assert_same(swap(None), plain)
        assert_same(swap(adapter), fused)
        assert_same(swap(None), plain)
        assert addresses(model) == before


def test_swaps_in_place_and_by_reload_follow_one_another_and_survive_a_fault(tmp_path, store):
    base = layouts.write(tmp_path / "base", "moe", "bf16")
    experts = write_adapter(tmp_path / "experts", "moe")
    attention = write_adapter(tmp_path / "attention", "moe", 5, experts=False)
    expected = {one: with_adapter(base, one, store) for one in (experts, attention)}
    config = config_of(base, "weight_loader")
    with configured(config, store) as loader:
        model = loader.load_model(config, config.model_config)
        swap, expected[None] = swapper(config, model), state_of(model)
        for adapter in (attention, experts, attention, None, attention):
            assert_same(swap(adapter), expected[adapter])
            assert bool(rank_of(model).fused_on_load) == (adapter is experts)

        def fail(weights):
            del model.load_weights
            model.load_weights(list(weights)[:-9])
            raise wl.DeviceError("injected")

        model.load_weights = fail
        with pytest.raises(wl.DeviceError, match="injected"):
            swap(experts)
        assert_same(state_of(model), expected[attention])
        (base / "model.safetensors").unlink()
        with pytest.raises(wl.AdapterError, match="reads the base again"):
            swap(experts)
        assert_same(swap(None), expected[None])


def test_an_adapter_of_the_original_is_refused_on_awq(tmp_path, store):
    base, extra = layouts.write(tmp_path / "base", "llama", "awq"), {}
    extra["lora"] = str(write_adapter(tmp_path / "a", "llama"))
    with pytest.raises(wl.AdapterError, match="AWQ has rescaled"):
        started(base, store, "weight_loader", model_loader_extra_config=extra)
