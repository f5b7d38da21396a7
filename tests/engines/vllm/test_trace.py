"""The trace needs only torch, so these run in every environment."""

import pytest
import torch
from torch import nn

from tests.support import randn
from weight_loader.engines.vllm.pieces import merged
from weight_loader.engines.vllm.trace import Trace


def traced(shape, stored, load):
    """Loads one checkpoint tensor into one parameter, as a model's own code would."""
    model = nn.Module()
    model.weight = nn.Parameter(torch.zeros(shape), requires_grad=False)
    trace = Trace(model)
    trace.expect("stored", stored)
    with trace:
        load(model.weight.data, stored)
    return trace, model


def fused_and_transposed(ranks):
    def load(weight, stored):
        for block, values in zip(weight.chunk(3), stored.t().chunk(3), strict=True):
            block.copy_(values.chunk(ranks)[-1])

    return load


def padded(weight, stored):
    weight[:3].copy_(stored[4:])
    weight[3:].fill_(0)


def stacked_experts(weight, stored):
    for half in range(2):
        for expert, values in enumerate(stored.mT.chunk(2, 1)[half]):
            weight[expert].chunk(2)[half].copy_(values[2:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("shape", "whole", "load", "count"),
    [
        ((9, 4), (6, 4), lambda weight, stored: weight[3:6].copy_(stored.narrow(0, 3, 3)), 1),
        ((4, 3), (4, 6), lambda weight, stored: weight.copy_(stored[:, 3:]), 1),
        ((1, 1, 4), (4,), lambda weight, stored: weight.copy_(stored.view(1, 1, 4)), 1),
        ((5, 4), (7, 4), padded, 1),
        ((12, 4), (4, 12), fused_and_transposed(1), 1),
        ((6, 4), (4, 12), fused_and_transposed(2), 3),
        ((3, 4, 5), (3, 5, 8), stacked_experts, 2),
    ],
)
def test_the_pieces_are_views_that_equal_the_checkpoints_slices(shape, whole, load, count, mode):
    stored = randn(*whole)
    with mode():
        trace, model = traced(shape, stored, load)
    pieces = merged(trace.pieces["stored"])
    assert len(pieces) == count
    assert not trace.transformed and trace.parameters["weight"].spoiled_by is None
    for piece in pieces:
        assert torch.equal(piece.span.view(model.weight), stored[piece.part])
    assert sum(stored[piece.part].numel() for piece in pieces) == model.weight.count_nonzero()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "load",
    [
        lambda weight, stored: weight.copy_(stored + 1),
        lambda weight, stored: weight.copy_(stored.view(2, 2, 4).transpose(0, 1).reshape(4, 4)),
        lambda weight, stored: weight[:2].copy_(stored[::2]),
        lambda weight, stored: weight.copy_(stored[0]),
        lambda weight, stored: weight.copy_(stored).mul_(2),
        lambda weight, stored: weight.copy_(stored)[1].zero_(),
        lambda weight, stored: weight.copy_(stored).t().contiguous(),
        lambda weight, stored: torch.empty(4, 4).copy_(weight.copy_(stored)),
    ],
)
def test_values_that_a_swap_would_miss_are_noticed(load, mode):
    with mode():
        trace, _ = traced((4, 4), randn(4, 4), load)
    assert "stored" in trace.transformed or trace.parameters["weight"].spoiled_by


def test_a_replaced_parameter_is_noticed():
    trace, model = traced((4,), randn(4), torch.Tensor.copy_)
    assert trace.parameters["weight"].is_in_place()
    model.weight.data = model.weight.data.clone()
    assert not trace.parameters["weight"].is_in_place()
