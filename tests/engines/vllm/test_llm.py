"""Real vLLM in this process, on tiny models."""

import copy
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.engines.vllm.offline import complete, running
from tests.engines.vllm.oracle import assert_answers_as, distance, with_adapters, write_adapter
from tests.engines.vllm.tiny import PROMPT, TOKENS, write_model
from tests.quantised.makers import pack
from tests.sources.server import isolate, serving
from weight_loader.engines.vllm import activate, active, update
from weight_loader.engines.vllm.prepacked import Prepacked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

KINDS = {
    "plain": {},
    "narrow": {"target_modules": ["k_proj"]},
    "dora": {"use_dora": True},
    "biases": {"bias": "all"},
    "saved": {"modules_to_save": ["norm", "lm_head"]},
    "embedding": {"target_modules": ["embed_tokens", "v_proj"]},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    model = write_model(root / "model", tie_word_embeddings=True, attention_bias=True)
    for seed, (kind, config) in enumerate(KINDS.items()):
        write_adapter(model, root / kind, seed, **config)
    return SimpleNamespace(root=root, folder=root / "model", model=model)


def reply(llm):
    llm.reset_prefix_cache()
    return complete(llm, PROMPT, TOKENS)


def rewritten(tiny, folder, change):
    shutil.copytree(tiny.folder, folder)
    tensors = load_file(tiny.folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("extra", [{}, {"keep": "host"}, {"keep": "disk"}], ids=str)
def test_every_kind_of_adapter_matches_peft_and_the_base_returns(tiny, extra):
    with running(tiny.folder, extra) as llm:
        start = reply(llm)
        for kind in KINDS:
            activate(llm, tiny.root / kind)
            assert active(llm) == {str(tiny.root / kind): 1}
            answer = complete(llm, PROMPT, TOKENS)  # from whatever the prefix cache still holds
            assert_answers_as(with_adapters(tiny.model, tiny.root / kind), PROMPT, answer)
            assert distance(answer, start) > 0.01
        mix = [tiny.root / "plain", tiny.root / "narrow"]
        activate(llm, dict.fromkeys(mix, 1))
        assert_answers_as(with_adapters(tiny.model, *mix), PROMPT, reply(llm))
        activate(llm, None)
        assert (reply(llm), active(llm)) == (start, {})


@pytest.mark.parametrize("form", ["shards", "pytorch"])
def test_bf16_equals_the_default_loader_before_and_after_a_swap(tiny, tmp_path, form):
    model = write_model(tmp_path, shard="300KB", attention_bias=True)
    if form == "pytorch":
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
        for path in tmp_path.glob("*.safetensors*"):
            path.unlink()
    with running(tmp_path, load_format="auto", dtype="bfloat16") as llm:
        expected = reply(llm)
        with pytest.raises(wl.AdapterError, match="--load-format weight_loader"):
            activate(llm, tiny.root / "plain")
    with running(tmp_path, {"io": "direct", "staging_bytes": 1 << 16}, dtype="bfloat16") as llm:
        assert reply(llm) == expected
        activate(llm, tiny.root / "biases")
        assert reply(llm) != expected
        activate(llm, None)
        assert reply(llm) == expected


@pytest.mark.parametrize(
    ("lacking", "named"),
    [
        ("model.layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"),
        ("model.layers.0.self_attn.k_proj.weight", "layers.0.self_attn.qkv_proj.weight.*q_proj"),
        ("model.layers.0.self_attn.v_proj.bias", "layers.0.self_attn.qkv_proj.bias"),
        ("model.embed_tokens.weight", "embed_tokens.weight"),
        ("model.norm.weight", "model.norm.weight"),
    ],
)
def test_a_missing_weight_stops_the_start(tiny, tmp_path, lacking, named):
    folder = rewritten(tiny, tmp_path / "model", lambda tensors: tensors.pop(lacking))
    with pytest.raises((wl.MismatchError, ValueError), match=named), running(folder):
        pass


def test_an_unknown_key_stops_the_start(tiny):
    with pytest.raises(ValueError, match="no key 'thread'"), running(tiny.folder, {"thread": 2}):
        pass


@pytest.mark.parametrize("kind", ["dora", "saved"])
@pytest.mark.parametrize("extra", [{}, {"keep": "disk"}], ids=str)
def test_a_reload_equals_a_fresh_start_with_the_active_adapter(tiny, tmp_path, kind, extra):
    newer = write_model(tmp_path, seed=1, tie_word_embeddings=True, attention_bias=True)
    extra = extra | {"lora": str(tiny.root / kind)}
    with running(tmp_path, extra) as llm:
        fresh = reply(llm)
    assert_answers_as(with_adapters(newer, tiny.root / kind), PROMPT, fresh)
    with running(tiny.folder, extra) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path)})
        assert (reply(llm), active(llm)) == (fresh, {str(tiny.root / kind): 1})
        if "keep" in extra or kind == "saved":
            activate(llm, None)
            assert_answers_as(newer, PROMPT, reply(llm))
        else:
            with pytest.raises(wl.AdapterError, match='add "keep"'):
                activate(llm, None)


@pytest.mark.filterwarnings("error:.*differs from the base")
@pytest.mark.parametrize("keep", ["disk", "host"])
def test_weights_that_a_reload_is_handed_become_the_base(tiny, tmp_path, keep):
    newer = write_model(tmp_path, seed=1, tie_word_embeddings=True, attention_bias=True)
    weights = load_file(tmp_path / "model.safetensors")
    with running(tiny.folder, {"keep": keep}) as llm:
        activate(llm, tiny.root / "plain")
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights.items()})
        assert_answers_as(with_adapters(newer, tiny.root / "plain"), PROMPT, reply(llm))
        activate(llm, None)
        assert_answers_as(newer, PROMPT, reply(llm))


def test_a_swap_that_is_refused_or_fails_midway_changes_nothing(tiny, tmp_path, monkeypatch):
    other = write_model(tmp_path / "other", hidden_size=256)
    write_adapter(other, tmp_path / "misfit", 0)
    repack, calls = Prepacked.repack, iter(range(1000))

    def fail_once(self, layer):
        if next(calls) == 3:
            raise MemoryError("no room")
        repack(self, layer)

    with running(tiny.folder) as llm:
        activate(llm, tiny.root / "narrow")
        before = reply(llm), active(llm)
        for adapters in (tmp_path / "misfit", {tiny.root / "dora": 1, tiny.root / "plain": 1}):
            with pytest.raises(wl.AdapterError, match=r"does not fit|cannot be mixed"):
                activate(llm, adapters)
        monkeypatch.setattr(Prepacked, "repack", fail_once)
        with pytest.raises(wl.WeightLoaderError, match="no room"):
            activate(llm, tiny.root / "plain")
        assert (reply(llm), active(llm)) == before


def test_a_remote_source_is_loaded_and_logged_without_its_query(tiny, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    shutil.copy(tiny.folder / "config.json", tmp_path)
    lines = []
    monkeypatch.setattr(logging.getLogger("vllm.weight_loader"), "handle", lines.append)
    with serving(tiny.folder) as server:
        url = f"{server.url}/model.safetensors"
        with running(tmp_path, {"source": f"{url}?signature=secret"}) as llm:
            assert_answers_as(tiny.model, PROMPT, reply(llm))
    (line,) = (record.getMessage() for record in lines)
    assert url in line and "(remote)" in line and "secret" not in line


def test_experts_that_vllm_repacks_are_swapped_and_fused_on_load(tmp_path):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = write_model(tmp_path / "model", "qwen3_moe", head_dim=32, **settings)
    attention = write_adapter(model, tmp_path / "attention", 0, target_modules=["q_proj", "o_proj"])
    expert, adapter = "model.layers.0.mlp.experts.1.up_proj", tmp_path / "expert.safetensors"
    down, up = torch.randn(2, 128) / 4, torch.randn(64, 2) / 4
    save_file({f"{expert}.lora_A.weight": down, f"{expert}.lora_B.weight": up}, adapter)
    adapted = copy.deepcopy(model)
    adapted.model.layers[0].mlp.experts.gate_up_proj.data[1, 64:] += up @ down
    with running(tmp_path / "model") as llm:
        start = reply(llm)
        activate(llm, attention)
        assert_answers_as(with_adapters(model, attention), PROMPT, reply(llm))
        activate(llm, {adapter: 1, attention: 1})
        assert_answers_as(with_adapters(adapted, attention), PROMPT, reply(llm))
        activate(llm, attention)
        assert_answers_as(with_adapters(model, attention), PROMPT, reply(llm))
        activate(llm, None)
        assert reply(llm) == start
    model = adapted
    on_stacks = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    stacks = write_adapter(model, tmp_path / "stacks", 1, 0.2, **on_stacks)
    with running(tmp_path / "model", {"lora": {str(adapter): 1, str(stacks): 1}}) as llm:
        assert_answers_as(with_adapters(model, stacks), PROMPT, reply(llm))
        assert distance(reply(llm), start) > 0.01

    tensors = load_file(tmp_path / "model/model.safetensors")
    del tensors[f"{expert}.weight"]
    save_file(tensors, tmp_path / "model/model.safetensors")
    with pytest.raises(wl.MismatchError, match="w13_weight"), running(tmp_path / "model"):
        pass


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_loads_as_by_default_and_takes_swaps_and_updates(tiny, tmp_path, bits):
    if bits == 4 and torch.backends.cpu.get_cpu_capability() == "AVX2":
        pytest.skip("vLLM's build for AVX2 has no kernel for int4")

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            weight = tensors.pop(name)
            blocks = weight.view(len(weight), -1, weight.shape[1] if bits == 8 else 32)
            scale = blocks.abs().amax(2, keepdim=True) / (2 ** (bits - 1) - 1)
            codes = (blocks / scale).round().view(weight.shape).to(torch.int8)
            tensors[f"{name}_scale"] = scale[..., 0].bfloat16()
            if bits == 8:
                tensors[name] = codes
            else:
                tensors[f"{name}_packed"] = pack(codes + 8, 4)
                tensors[f"{name}_shape"] = torch.tensor(weight.shape)

    folder = rewritten(tiny, tmp_path / "model", quantise)
    kind = {"num_bits": bits, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": kind | {"strategy": "channel"},
        "input_activations": kind | {"strategy": "token", "dynamic": True},
    }
    if bits == 4:
        scheme = {"targets": ["Linear"], "weights": kind | {"strategy": "group", "group_size": 32}}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if bits == 8 else "pack-quantized",
        "config_groups": {"all": scheme},
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    with running(folder, load_format="auto", dtype="bfloat16") as llm:
        expected = reply(llm)
    wl.convert(folder, tmp_path / "merged", lora=(adapter := tiny.root / "plain"))
    with running(tmp_path / "merged", load_format="auto", dtype="bfloat16") as llm:
        fused = reply(llm)
    assert distance(fused, expected) > 0.01
    with running(folder, {"lora": str(adapter)}, dtype="bfloat16") as llm:
        assert (reply(llm), active(llm)) == (fused, {str(adapter): 1})
        activate(llm, None)
        assert (reply(llm), active(llm)) == (expected, {})
        activate(llm, adapter)
        assert reply(llm) == fused
        update(llm, wl.load(folder))
        assert reply(llm) == fused
        with pytest.raises(wl.AdapterError, match="the base came as tensors"):
            activate(llm, None)
        update(llm, folder)
        activate(llm, None)
        assert reply(llm) == expected
