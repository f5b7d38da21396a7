"""Adapters written by hand, and their maths in f64, for tests that must run without PEFT."""

import json

import torch
from torch import nn

from tests.support import randn, write_file

WIDTH, VOCABULARY = 16, 24
SHAPES = {"embed": (VOCABULARY, WIDTH), "up": (32, WIDTH), "down": (WIDTH, 32)}
SHAPES |= {"square": (WIDTH, WIDTH), "lm_head": (VOCABULARY, WIDTH)}


class Net(nn.Module):
    def __init__(self, tied=False, seed=0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        for name in ("up", "down", "square", "lm_head"):
            setattr(self, name, nn.Linear(*SHAPES[name][::-1], bias=name != "lm_head"))
        for number, parameter in enumerate(self.parameters()):
            parameter.data = randn(*parameter.shape, seed=100 * seed + number)
        if tied:
            self.lm_head.weight = self.embed.weight


def state(model):
    tensors = model if isinstance(model, dict) else model.state_dict()
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def factors(modules=("up", "down"), seed=0, rank=2, dora=False):
    """Small whole numbers over 8, so that their products and sums are exact in any order."""
    tensors = {}
    for number, module in enumerate(modules):
        rows, columns = SHAPES[module]
        for side, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            values = randn(*shape, seed=1000 * seed + 10 * number + ord(side))
            tensors[f"{module}.lora_{side}.weight"] = (values * 4).round() / 8
        if dora:
            tensors[f"{module}.lora_magnitude_vector"] = randn(rows, seed=seed).abs() + 1
    return tensors


def write_peft(folder, tensors, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | fields
    (folder / "adapter_config.json").write_text(json.dumps(config))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    write_file(folder / "adapter_model.safetensors", named)
    return folder


def fused(base, *mix, scale=2):
    """`mix` holds pairs of factors and a strength. Rounded through fp32, as the product is."""
    result = {name: tensor.double().clone() for name, tensor in base.items()}
    for tensors, strength in mix:
        for key, down in tensors.items():
            if (module := key.removesuffix(".lora_A.weight")) != key:
                weight = result[f"{module}.weight"]
                weight += scale * strength * (tensors[f"{module}.lora_B.weight"] @ down).double()
                if (magnitude := tensors.get(f"{module}.lora_magnitude_vector")) is not None:
                    weight *= (magnitude / weight.norm(dim=1))[:, None]
    return {name: result[name].float().to(tensor.dtype) for name, tensor in base.items()}


def assert_near(actual, expected):
    torch.testing.assert_close(state(actual), expected, rtol=1e-5, atol=1e-5)
