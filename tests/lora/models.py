"""Tiny transformers models, and adapters that PEFT itself makes for them."""

import copy
import warnings

import pytest
import torch

TOKENS = torch.tensor([[1, 5, 7, 3, 9, 11, 2, 5]])
VOCABULARY = 40


def tiny(kind, tied=False, **changes):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2}
    name, fields = {
        "llama": ("LlamaForCausalLM", sizes | {"attention_bias": True, "mlp_bias": True}),
        "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}),
        "bigcode": ("GPTBigCodeForCausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
        "mixtral": ("MixtralForCausalLM", sizes | experts),
        # Its experts are [E, in, out], and with these sizes one stack is square.
        "gpt_oss": (
            "GptOssForCausalLM",
            sizes | experts | {"intermediate_size": 16, "head_dim": 8},
        ),
    }[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    config = model_class.config_class(**common | fields | changes, tie_word_embeddings=tied)
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model


def adapt(model, folder, seed=1, spread=0.15, **fields):
    """Saves a random adapter, and returns PEFT's unmerged model: the oracle."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | fields)
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * spread)
        adapted.save_pretrained(folder)
    return adapted


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def assert_close(model, expected):
    assert (logits(model) - expected).abs().max() < 1e-3
