"""Every way of fusing gives the logits of PEFT's unmerged forward pass."""

import copy
import json

import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.lora.handmade import state
from tests.lora.models import adapt, assert_close, logits, tiny
from tests.support import SMOL, assert_same, randn, write_file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*into an untied model")

NAMES = {
    "llama": (["q_proj", "o_proj", "down_proj"], "embed_tokens", "norm"),
    "gpt2": (["c_attn", "c_proj"], "wte", "ln_f"),
    "gpt_oss": (["q_proj", "o_proj"], "embed_tokens", "norm"),  # experts, and biases
}


def features(kind):
    linear, embedding, norm = NAMES[kind]
    return {
        "plain": {},
        "rslora": {"use_rslora": True},
        "patterns": {
            "rank_pattern": {rf"1\..*\.{linear[0]}": 2, linear[0]: 6},
            "alpha_pattern": {linear[1]: 11, "proj": 99},
        },
        "dora": {"use_dora": True},
        "embedding": {"target_modules": [*linear, embedding]},
        "dora_embedding": {"target_modules": [*linear, embedding], "use_dora": True},
        "head": {"target_modules": [*linear, "lm_head"]},
        "embedding_and_head": {"target_modules": [embedding, "lm_head"]},
        "kept_tied": {"target_modules": [embedding, "lm_head"], "ensure_weight_tying": True},
        "lora_bias": {"lora_bias": True},
        "bias_lora_only": {"bias": "lora_only"},
        "bias_all": {"bias": "all", "modules_to_save": [norm]},
        "saved_head": {"modules_to_save": ["lm_head", norm]},
        "saved_embedding": {"modules_to_save": [embedding]},
        "saved_kept_tied": {"modules_to_save": [embedding], "ensure_weight_tying": True},
        "tokens": {"trainable_token_indices": [5, 1, 30]},
        "tokens_and_head": {"trainable_token_indices": [5, 1], "target_modules": ["lm_head"]},
        "tokens_by_name": {"trainable_token_indices": {embedding: [5, 1], "lm_head": [7, 2]}},
    }


def check_every_way(model, folder, expected):
    base, adapter = folder / "base", folder / "adapter"
    model.save_pretrained(base)
    before = state(model)
    assert (logits(model) - expected).abs().max() > 0.1

    assert_close(wl.from_pretrained(base, lora=adapter), expected)
    filled = copy.deepcopy(model)
    wl.open(base).load_into(filled, lora=adapter)
    assert_close(filled, expected)
    tensors = wl.load(base, lora=adapter)
    assert_close(
        type(model).from_pretrained(None, config=model.config, state_dict=tensors), expected
    )
    swapper = wl.LoraSwapper(model)
    swapper.add("a", adapter)
    swapper.activate("a")
    assert_close(model, expected)
    swapper.activate(None)
    assert_same(state(model), before)


@pytest.mark.parametrize("feature", features("llama"))
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", NAMES)
def test_each_feature_matches_peft(tmp_path, kind, tied, feature):
    model = tiny(kind, tied)
    fields = {"target_modules": NAMES[kind][0]} | features(kind)[feature]
    check_every_way(model, tmp_path, logits(adapt(model, tmp_path / "adapter", **fields)))


@pytest.mark.parametrize(
    ("kind", "tied", "parameters", "changes"),
    [
        ("mixtral", False, ["experts.gate_up_proj", "experts.down_proj"], {}),
        ("mixtral", True, ["experts.down_proj", "gate.weight"], {}),
        ("mixtral", False, ["experts.gate_up_proj"], {"intermediate_size": 8}),  # square
        ("gpt_oss", False, ["experts.gate_up_proj", "experts.down_proj"], {}),
        ("gpt_oss", True, ["experts.down_proj"], {}),  # square
    ],
)
def test_stacked_experts_match_peft(tmp_path, kind, tied, parameters, changes):
    model = tiny(kind, tied, **changes)
    fields = {"target_modules": ["q_proj"], "rank_pattern": {"down_proj": 2}, "spread": 0.3}
    oracle = adapt(model, tmp_path / "adapter", target_parameters=parameters, **fields)
    check_every_way(model, tmp_path, logits(oracle))


@pytest.mark.parametrize("modules", ["all-linear", ["w1", "w2", "w3", "gate"]])
def test_targets_that_peft_moves_onto_the_stacks_match(tmp_path, modules):
    model = tiny("mixtral")
    oracle = adapt(model, tmp_path / "adapter", target_modules=modules, spread=0.3)
    check_every_way(model, tmp_path, logits(oracle))


@pytest.mark.parametrize("kind", ["gpt2", "bigcode"])
@pytest.mark.parametrize("saved_flag", [False, True])
def test_a_square_weight_is_turned_by_its_type_and_not_by_the_flag(tmp_path, kind, saved_flag):
    model, file = tiny(kind), tmp_path / "adapter/adapter_config.json"
    oracle = adapt(model, file.parent, target_modules=["attn.c_proj", "lm_head"])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"fan_in_fan_out": saved_flag}))
    check_every_way(model, tmp_path, logits(oracle))


def test_gpt2_stored_without_its_prefix_takes_an_adapter_that_has_it(tmp_path):
    model = tiny("gpt2", tied=True)
    oracle = adapt(model, tmp_path / "adapter", target_modules=["c_proj", "lm_head"])
    model.save_pretrained(tmp_path / "base")
    write_file(tmp_path / "base/model.safetensors", state(model.transformer))
    assert_close(wl.from_pretrained(tmp_path / "base", lora=tmp_path / "adapter"), logits(oracle))
    checkpoint = wl.open(tmp_path / "base")
    checkpoint.load_into(model, rename="transformer.{}".format, lora=tmp_path / "adapter")
    assert_close(model, logits(oracle))
    assert_same(checkpoint.load(lora=tmp_path / "adapter")["lm_head.weight"], model.lm_head.weight)
    assert model.config.tie_word_embeddings is False


@pytest.mark.parametrize("use_dora", [False, True])
def test_strength_is_pefts_set_scale(tmp_path, use_dora):
    model = tiny("llama")
    oracle = adapt(model, tmp_path / "adapter", use_dora=use_dora, modules_to_save=["norm"])
    for module in oracle.modules():
        if hasattr(module, "lora_A"):
            module.set_scale("default", -0.6)
    model.save_pretrained(tmp_path / "base")
    fused = wl.from_pretrained(tmp_path / "base", lora={tmp_path / "adapter": -0.6})
    assert_close(fused, logits(oracle))


def test_a_mix_matches_peft_with_both_adapters_active(tmp_path):
    model = tiny("llama", tied=True)
    oracle = adapt(model, tmp_path / "a", target_modules=["q_proj", "embed_tokens"])
    adapt(model, tmp_path / "b", seed=2, r=3, target_modules=["q_proj", "up_proj", "embed_tokens"])
    oracle.load_adapter(tmp_path / "b", "b")
    oracle.base_model.set_adapter(["default", "b"])
    swapper = wl.LoraSwapper(model)
    for name in "ab":
        swapper.add(name, tmp_path / name)
    swapper.activate({"a": 1, "b": 1})
    assert_close(model, logits(oracle))


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_can_bring_a_larger_vocabulary(tmp_path, tied):
    model, base, adapter = tiny("llama", tied), tmp_path / "base", tmp_path / "adapter"
    model.save_pretrained(base)
    small = copy.deepcopy(model)
    model.resize_token_embeddings(48, mean_resizing=False)
    oracle = adapt(model, adapter, target_modules=["q_proj", "embed_tokens", "lm_head"])
    fused = wl.from_pretrained(base, lora=adapter)
    assert_close(fused, logits(oracle))
    wl.open(base).load_into(model, lora=adapter)
    assert_close(model, logits(oracle))
    last = wl.load(base, "lm_head", lora=adapter, slices={"lm_head.weight": (slice(-4, None),)})
    assert_same(last["lm_head.weight"], fused.lm_head.weight[44:])
    with pytest.raises(wl.AdapterError, match="resize"):
        wl.LoraSwapper(small).add("a", adapter)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = nn.Conv1d(4, 4, 3, padding=1)
        self.two = nn.Conv2d(4, 6, (3, 2), padding="same")
        self.three = nn.Conv3d(6, 4, 1)
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.three(self.two(self.one(x)[..., None])[..., None]).flatten(2)
        return self.attention(x, x, x)[0]


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(
    "fields",
    [{"use_dora": True}, {"lora_bias": True}, {"target_modules": ["attention", "two"]}],
    ids=["dora", "lora_bias", "attention"],
)
def test_convolutions_and_packed_attention_match_peft(tmp_path, fields):
    torch.manual_seed(0)
    model, x = Mixed(), randn(2, 4, 8)
    fields = {"target_modules": ["one", "two", "three"], "spread": 0.4} | fields
    expected = adapt(model, tmp_path, **fields)(x)
    assert (model(x) - expected).abs().max() > 0.1
    wl.open(write_file(tmp_path / "base.safetensors", state(model))).load_into(model, lora=tmp_path)
    assert (model(x) - expected).abs().max() < 1e-3


@pytest.mark.hub
def test_a_real_model_matches_peft(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    # With a much stronger adapter, PEFT's own fp32 pass is over 1e-3 from its fp64 one.
    fields = {"target_modules": ["q_proj", "v_proj", "o_proj"], "use_dora": True, "spread": 0.003}
    fields |= {"modules_to_save": ["norm"], "trainable_token_indices": [5]}
    expected = logits(adapt(model, tmp_path, **fields))
    assert (logits(model) - expected).abs().max() > 0.1
    assert_close(wl.from_pretrained(SMOL, dtype=torch.float32, lora=tmp_path), expected)
