"""A tiny model of any of transformers' architectures."""

import pytest
import torch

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
    transformers = pytest.importorskip("transformers")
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
