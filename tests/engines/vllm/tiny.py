"""Random models of real architectures, small enough to start in a second."""

import torch
import transformers

PROMPT = [(7 * step) % 190 + 3 for step in range(140)]  # longer than a block of the prefix cache
TOKENS = 4

_SIZES = {
    "vocab_size": 203,  # which vLLM pads
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # which two ranks both hold
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_model(folder, kind="llama", seed=0, shard="1GB", **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(_SIZES | settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, max_shard_size=shard)
    return model
