"""Work grows with the job. It is counted in function calls, which no other process can disturb."""

import cProfile
import pstats
import re

import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.support import assert_same, write_file
from weight_loader.lora.config import Patterns


def calls(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def stack(depth):
    return nn.ModuleList(
        nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(20)) for _ in range(depth)
    )


def adapter_for(model):
    modules = [name.removesuffix(".weight") for name in model.state_dict()]
    return {
        f"{module}.lora_{side}.weight": torch.full((2, 2), number % 7 / 8)
        for number, module in enumerate(modules)
        for side in "AB"
    }


def into_the_model(checkpoint, model, layer, lora):
    checkpoint.load_into(model, layer, lora=lora)


def into_the_layer(checkpoint, model, layer, lora):
    checkpoint.load_into(model[int(layer)], layer, rename=lambda n: n.partition(".")[2], lora=lora)


def by_load(checkpoint, model, layer, lora):
    for name, tensor in checkpoint.load(layer, lora=lora).items():
        model.get_parameter(name).data = tensor


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("fill", [into_the_model, into_the_layer, by_load])
def test_a_layer_costs_the_same_however_many_there_are(tmp_path, fill, has_adapter):
    def cost(depth):
        stored, tensors = state(stack(depth)), adapter_for(model := stack(depth))
        checkpoint = wl.open(write_file(tmp_path / f"{depth}.safetensors", stored))
        lora = write_peft(tmp_path / str(depth), tensors) if has_adapter else None
        count = calls(lambda: [fill(checkpoint, model, str(n), lora) for n in range(depth)])
        assert_same(state(model), fused(stored, (tensors, has_adapter)))
        return count / depth

    assert cost(24) < 1.25 * cost(4)


def test_a_rank_pattern_may_list_every_module(tmp_path):
    def cost(depth):
        tensors = adapter_for(stack(depth))
        ranks = {name.rpartition(".lora_")[0]: 2 for name in tensors}
        fields = {"r": 8, "rank_pattern": ranks, "alpha_pattern": ranks, "target_modules": [*ranks]}
        folder = write_peft(tmp_path / str(depth), tensors, **fields)
        return calls(lambda: wl.open_adapter(folder)) / depth

    assert cost(24) < 1.25 * cost(4)


def test_patterns_match_as_in_peft():
    texts = [
        "a.b",
        r"a\.b",
        "^a.b",
        "b$",
        "b",
        "a.*",
        "1.a.b",
        "ab",
        "",
        ".",
        "a|c",
        "^c.a.b$",
        ".b",
    ]
    names = ["a.b", "axb", "c.a.b", "c.axb", "b", "ab", "11.a.b", "1.a.b", "c", "c.ab", "a.bb"]
    for start in range(len(texts)):
        values = {text: number for number, text in enumerate(texts[start:] + texts[:start])}
        for name in names:
            matches = (values[text] for text in values if re.match(rf"(.*\.)?({text})$", name))
            assert Patterns(values).get(name, -1) == next(matches, -1), (name, values)


def test_what_changes_between_two_layers_is_seen(tmp_path):
    stored = state(Net(tied=True))
    checkpoint, model = wl.open(write_file(tmp_path / "m.safetensors", stored)), Net(seed=1)
    lora = write_peft(tmp_path / "a", factors(["up", "lm_head"]))
    checkpoint.load_into(model, "up", lora=lora)

    write_peft(lora, tensors := factors(["up", "lm_head"], seed=1), lora_alpha=4.0)
    checkpoint.load_into(model, "up", lora=lora)
    checkpoint.load_into(model, "embed", lora=lora)
    model.lm_head.weight = model.embed.weight
    checkpoint.load_into(model, ["lm_head", "down", "square"], lora=lora)
    assert_same(state(model), fused(stored, (tensors, 1)))


@pytest.mark.parametrize("share", [lambda weight: weight, lambda weight: nn.Parameter(weight.data)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_tie_to_another_part_of_the_model_is_found(share, device):
    model, stored = Net(seed=1).to(device), state(Net(tied=True))
    model.lm_head.weight = share(model.embed.weight)
    assert wl.open(stored).load_into(model, "embed").loaded == ["embed.weight", "lm_head.weight"]
    assert_same(model.lm_head.weight, stored["embed.weight"])
