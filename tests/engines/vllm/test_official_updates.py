"""Updates in official vLLM, on the CUDA double. Each must leave what a fresh start would."""

import json
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.model_loader.reload.inplace import reload_weights

import weight_loader as wl
from tests.engines.vllm import layouts
from tests.engines.vllm.building import config_of, configured, state_of
from tests.support import ON_DOUBLE, assert_same
from weight_loader.engines.serving import protocol
from weight_loader.engines.vllm import worker as plugin

pytestmark = pytest.mark.skipif(not ON_DOUBLE, reason="make test-vllm-official")


@pytest.fixture(autouse=True)
def quantising_with_torch(monkeypatch):
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", layouts.scaled_fp8_quant)
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def started(folder, store, **settings):
    """What the plugin uses of a worker. A whole one would need a forward pass."""
    config = config_of(folder, "weight_loader", **settings)
    with configured(config, store) as loader:
        model = loader.load_model(config, config.model_config)

        def reload(weights_iterator):
            reload_weights(config, model, weights_iterator, None, True)

        worker = SimpleNamespace(**vars(config), vllm_config=config, rank=0, reload_weights=reload)
        worker.load_model, worker.get_model = lambda: None, lambda: model
        worker.execute_model = None
        plugin.attach(worker)
        worker.load_model()
        yield worker


def update(worker, folder):
    new = protocol.NewCheckpoint(folder.name, str(folder))
    protocol.update(lambda *step: [plugin.answer(worker, *step)], nullcontext, new)


@pytest.mark.parametrize(
    ("kind", "old", "new", "quantization"),
    [
        ("llama", "bf16", "bf16", None),
        ("llama", "bf16", "bf16", "fp8"),
        ("llama", "block_fp8", "block_fp8", None),
        ("llama", "block_fp8", "bf16", None),
        ("llama", "channel_fp8", "bf16", None),
        ("moe", "bf16", "bf16", None),
        ("moe", "block_fp8", "bf16", None),
    ],
)
def test_an_update_equals_a_fresh_start(kind, old, new, quantization, tmp_path, store):
    first = layouts.write(tmp_path / "old", kind, old)
    second = converted = layouts.write(tmp_path / "new", kind, new, seed=1)
    if new != old:
        converted, like = layouts.write(tmp_path / "converted", kind, old), wl.open(first)
        target = {"block_fp8": "fp8-block", "channel_fp8": "fp8"}[old]
        scales = next(info.dtype for name, info in like.items() if "weight_scale" in name)
        tensors = wl.load(second, quantize=target, dtype=scales)
        tensors = {name: tensor.to(like[name].dtype) for name, tensor in tensors.items()}
        save_file(tensors, converted / "model.safetensors")
    lacking = layouts.write(tmp_path / "lacking", kind, new, seed=2)
    tensors = load_file(lacking / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(tensors, lacking / "model.safetensors")

    with started(converted, store, quantization=quantization) as worker:
        expected = state_of(worker.get_model())
    with started(first, store, quantization=quantization) as worker:
        model = worker.get_model()
        before = {name: tensor.clone() for name, tensor in state_of(model).items()}
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        with pytest.raises(wl.MismatchError, match=r"lacks .*k_proj"):
            update(worker, lacking)
        assert_same(state_of(model), before)
        update(worker, second)
        assert_same(state_of(model), expected)
        worker.reload_weights(weights_path=str(first))
        assert_same(state_of(model), before)
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses


def tied(folder, layout, seed, head_factor=None):
    layouts.write(folder, "llama", layout, seed)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    if head_factor:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * head_factor
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", ["bf16", "block_fp8"], ids=["in place", "reloaded"])
def test_a_head_that_has_left_its_embeddings_is_refused(layout, tmp_path, store):
    repeated, parted = (tied(tmp_path / f"times-{n}", layout, 1, head_factor=n) for n in (1, 2))
    with started(tied(tmp_path / "expected", layout, 1), store) as worker:
        expected = state_of(worker.get_model())
    with started(tied(tmp_path / "old", layout, 0), store) as worker:
        before = {name: tensor.clone() for name, tensor in state_of(worker.get_model()).items()}
        with pytest.raises(wl.MismatchError, match="different values"):
            update(worker, parted)
        assert_same(state_of(worker.get_model()), before)
        update(worker, repeated)
        assert_same(state_of(worker.get_model()), expected)
