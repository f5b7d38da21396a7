"""load_into takes what a strict load_state_dict takes, to the same values."""

import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.lora.handmade import state
from tests.support import assert_same, randn


class WithNotes(nn.Linear):
    notes = torch.empty(0, dtype=torch.uint8)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


class Rescaling(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *rest):
        tensors[f"{prefix}weight"] *= tensors.pop(f"{prefix}gain")
        super()._load_from_state_dict(tensors, prefix, *rest)


LINEAR = {"weight": randn(2, 3), "bias": randn(2)}
NORM = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), randn(2))
CASES = {
    "extra state": (lambda: WithNotes(3, 2), LINEAR | {"_extra_state": torch.arange(5).byte()}),
    "its own method": (lambda: Rescaling(3, 2), LINEAR | {"gain": randn(1)}),
    "a hook": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        {"weight_g": randn(2, 1), "weight_v": randn(2, 3), "bias": randn(2)},
    ),
    "a default": (lambda: nn.BatchNorm1d(2), NORM),
}


@pytest.mark.parametrize("case", CASES)
def test_a_modules_own_loading_code_runs(case):
    make, tensors = CASES[case]
    stored = {f"0.{name}": tensor.clone() for name, tensor in tensors.items()}
    kind = type((model := nn.Sequential(make()))[0])
    (expected := nn.Sequential(make())).load_state_dict(state(stored))
    wl.open(stored).load_into(model)
    assert_same(state(model), state(expected))
    assert type(model[0]) is kind


def test_nothing_is_written_if_the_rest_does_not_fit():
    before = state(model := nn.Sequential(Rescaling(3, 2)))
    stored = {f"0.{name}": tensor for name, tensor in CASES["its own method"][1].items()}
    with pytest.raises(wl.MismatchError, match="'other'"):
        wl.open(stored | {"other": randn(1)}).load_into(model)
    assert_same(state(model), before)
