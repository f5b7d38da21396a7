"""PEFT's adapter_config.json. If it is taken, the weight must be fused at the scale it says."""

import json
import math
import re

import torch

import weight_loader as wl
from tests.fuzz.engine import Target
from tests.support import randn, write_file

_WEIGHT, _DOWN, _UP = randn(4, 6), randn(2, 6, seed=1), randn(4, 2, seed=2)
_PLAIN = {"peft_type": "LORA", "r": 2, "lora_alpha": 16, "target_modules": ["q"], "bias": "none"}
_FULL = _PLAIN | {
    "r": 8,
    "rank_pattern": {"^block.k": 4, "q": 2},
    "alpha_pattern": {"(b.*)\\.q": 3.5},
    "use_rslora": True,
    "use_dora": False,
    "init_lora_weights": "gaussian",
    "modules_to_save": ["head"],
    "exclude_modules": "block\\.(k|v)+",
    "layers_to_transform": [],
    "trainable_token_indices": None,
    "peft_version": "0.18.1",
    "task_type": "CAUSAL_LM",
}


def _seeds(folder):
    write_file(folder / "base.safetensors", {"block.q.weight": _WEIGHT})
    factors = {"lora_A": _DOWN, "lora_B": _UP}
    keyed = {f"base_model.model.block.q.{name}.weight": t for name, t in factors.items()}
    write_file(folder / "adapter_model.safetensors", keyed)
    return [json.dumps(config, indent=2).encode() for config in (_PLAIN, _FULL)]


def _run(data, folder):
    (folder / "adapter_config.json").write_bytes(data)
    [fused] = wl.load(folder / "base.safetensors", lora=folder, threads=1).values()
    config = json.loads(data)
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", "block.q"))
    scale = next(matching, config["lora_alpha"]) / (math.sqrt(2) if config.get("use_rslora") else 2)
    expected = (_WEIGHT + scale * _UP.double() @ _DOWN.double()).float()
    if expected.abs().max() < 1e37:
        torch.testing.assert_close(fused, expected, rtol=1e-5, atol=1e-5 * max(1, abs(scale)))


TARGETS = [Target("adapter-config", _seeds, _run)]
