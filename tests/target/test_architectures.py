"""An all-linear PEFT adapter, through every call, on many of transformers' architectures.

A sample runs by default. `make test-architectures` runs them all.
"""

import copy
import os

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import state
from tests.lora.models import TOKENS, adapt
from tests.support import assert_same
from weight_loader.cli import verify

transformers = pytest.importorskip("transformers")

SAMPLE = ["mixtral", "gemma3", "nomic_bert"]
OTHERS = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi", "phi3", "gpt2", "gpt_neox", "opt"),
    *("bloom", "falcon", "olmo2", "cohere", "starcoder2", "granite", "bert", "t5", "bart"),
    *("qwen2_moe", "qwen3_moe", "olmoe", "dots1", "gpt_oss", "granitemoe", "glm4_moe"),
    *("deepseek_v3", "ernie4_5_moe", "hunyuan_v1_moe", "minimax_m2", "qwen3_next", "flex_olmo"),
    *("llava", "paligemma", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
]
SIZES = {
    64: "vocab_size",
    32: "hidden_size n_embd d_model embed_dim out_hidden_size projection_dim",
    24: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim image_size",
    8: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim patch_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mm_tokens_per_image",
    2: "num_hidden_layers n_layer num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_attention_heads n_head num_heads num_key_value_heads encoder_attention_heads moe_k depth "
    "decoder_attention_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}
SPECIAL = {
    "opt": {"word_embed_proj_dim": 32},
    "deepseek_v3": {"head_dim": 8},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "dots1": {"n_shared_experts": 1},
    "hunyuan_v1_moe": {"head_dim": 16},
}


def shrunk(config):
    fields = config.to_dict()
    small = {key: size for size, keys in SIZES.items() for key in keys.split() if key in fields}
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            small[key] = {"model_type": inner.model_type, **shrunk(inner)}
    if config.model_type.startswith(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl")):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        small |= {"rope_parameters": rope} if "rope_parameters" in fields else {}
    return small


def build(kind):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default)(**shrunk(default) | SPECIAL.get(kind, {}))
    if "vision_config" in config.sub_configs:
        auto = transformers.AutoModelForImageTextToText
    elif config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    else:
        auto = getattr(transformers, f"AutoModelFor{'Masked' if 'bert' in kind else 'Causal'}LM")
    torch.manual_seed(0)
    return auto.from_config(config)


def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=TOKENS, **more).logits


@pytest.mark.parametrize("kind", SAMPLE + OTHERS * bool(os.environ.get("EVERY_ARCHITECTURE")))
def test_every_call_takes_the_adapter_and_matches_peft(tmp_path, kind):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    (made := build(kind)).save_pretrained(base)
    model = type(made).from_pretrained(base)
    stacks = {
        ".".join(n.split(".")[-2:])
        for n, p in model.named_parameters()
        if "experts." in n and p.dim() == 3
    }
    oracle = adapt(
        model, adapter, target_modules="all-linear", target_parameters=sorted(stacks) or None
    )
    before, expected = state(model), outputs(oracle)
    assert (outputs(model) - expected).abs().max() > 1e-2

    def check(fused):
        torch.testing.assert_close(outputs(fused), expected, rtol=1e-3, atol=1e-3)

    check(reference := wl.from_pretrained(base, lora=adapter))
    tensors = wl.load(base, lora=adapter)
    wl.convert(base, tmp_path / "out", lora=adapter)
    verify.command(str(base), [str(adapter)])
    filled = copy.deepcopy(model)
    for parameter in filled.parameters():
        parameter.data.fill_(7)
    wl.open(base).load_into(filled, lora=adapter)
    # As in vLLM, which holds views under the checkpoint's names.
    in_engine = wl.LoraSwapper(views := wl.load(base), base, slices={})
    in_engine.add("a", adapter)
    in_engine.activate("a")
    for fused in (
        type(model).from_pretrained(None, config=model.config, state_dict=views),
        type(model).from_pretrained(None, config=model.config, state_dict=tensors),
        type(model).from_pretrained(tmp_path / "out"),
        filled,
    ):
        check(fused)
        torch.testing.assert_close(state(fused), state(reference))  # a vision tower's too
    for keep in ("device", "host", "disk"):
        swapper = wl.LoraSwapper(model, base, keep)
        swapper.add("a", adapter)
        swapper.activate("a")
        check(model)
        swapper.activate(None)
        assert_same(state(model), before)
