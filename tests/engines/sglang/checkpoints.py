"""Checkpoints and adapters of a tiny Llama, fit and unfit, as a server's folders hold them."""

import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from tests.engines.vllm.oracle import write_adapter
from tests.engines.vllm.tiny import write_model

DOWN = "model.layers.1.mlp.down_proj.weight"
UNFIT = {"lacking": "lacks .*down_proj", "nan": "down_proj.* has 1 NaN", "rope": "rope_theta"}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "head_dim": 32,
    "num_key_value_heads": 2,
}


def write_folders(root):
    steps, adapters = root / "steps", root / "adapters"
    models = {
        name: write_model(steps / name, seed=seed, tie_word_embeddings=True, attention_bias=True)
        for seed, name in enumerate("abc")
    }
    write_adapter(models["a"], adapters / "plain", 0)
    write_adapter(models["a"], adapters / "dora", 1, use_dora=True)
    poisoned = load_file(steps / "b/model.safetensors")[DOWN]
    poisoned[-1, -1] = torch.nan  # in the last rank's part alone
    write_changed(steps / "b", steps / "lacking", {DOWN: None})
    write_changed(steps / "b", steps / "nan", {DOWN: poisoned})
    config = shutil.copytree(steps / "b", steps / "rope") / "config.json"
    config.write_text(config.read_text().replace("10000.0", "500000.0"))
    variables = {"WEIGHT_LOADER_CHECKPOINTS": steps, "WEIGHT_LOADER_ADAPTERS": adapters}
    return SimpleNamespace(steps=steps, adapters=adapters, models=models, variables=variables)


def write_changed(folder, copy, changes):
    """None leaves a tensor out."""
    tensors = load_file(folder / "model.safetensors")
    assert changes.keys() <= tensors.keys()
    kept = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    save_file(kept, shutil.copytree(folder, copy) / "model.safetensors")
    return copy
