"""Placeholders under the options that decode and encode, and between two devices."""

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import NAME, adapter, make, weight
from tests.support import ON_DOUBLE, assert_same, randn, write_file


def last_rank(weights, axis, device, dtype=None):
    """Its half of each matrix, in parameters of its own."""
    parameters = {}
    for name, tensor in weights.items():
        own = tensor.chunk(2, axis)[-1] if tensor.dim() == 2 else tensor
        parameters[name] = torch.empty(own.shape, dtype=dtype or own.dtype, device=device)
        parameters[name].copy_(own)
    return parameters


@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("kind", ["block", "W4A16", "gptq g_idx"])
def test_a_decoded_weight_is_rounded_as_in_a_load(tmp_path, device, kind, dtype):
    ckpt = wl.open((made := make(kind)).write(tmp_path))
    for axis in (0, 1):
        with ckpt.deferred(dequantize=True) as weights:
            model = last_rank(weights, axis, device, dtype)
        assert_same(model[NAME], made.decoded.chunk(2, axis)[1].to(dtype or made.decoded.dtype))


@pytest.mark.parametrize(("quantize", "rows"), [("fp8", 4), ("fp8-block", 256)])
def test_codes_and_scales_are_those_of_a_load(tmp_path, device, quantize, rows):
    ckpt = wl.open(write_file(tmp_path / "model.safetensors", {NAME: weight(rows)}))
    options = {"quantize": quantize, "device": device}
    whole = ckpt.load(**options)
    for axis in (0, 1):
        with ckpt.deferred(**options) as weights:
            model = last_rank(weights, axis, device)
        assert_same(model, last_rank(whole, axis, device))
    with ckpt.deferred(**options) as weights:
        read = {name: weights[name].float() for name in reversed(list(weights))}
    assert_same(read, {name: tensor.float() for name, tensor in whole.items()})


def test_an_adapter_goes_into_stored_codes_as_in_a_load(tmp_path, device):
    ckpt = wl.open((made := make("block")).write(tmp_path / "base"))
    options = {"lora": adapter(tmp_path / "lora", made.decoded, 0.1)[0], "device": device}
    with ckpt.deferred(**options) as weights:
        model = last_rank(weights, 1, device)
    assert_same(model, last_rank(ckpt.load(**options), 1, device))


@pytest.mark.cuda
@pytest.mark.skipif(not ON_DOUBLE, reason="the double counts the bytes")
@pytest.mark.parametrize(("rows", "axis"), [(16, 0), (768, 0), (16, 1)])
def test_a_gpu_is_sent_only_what_its_parameters_hold(tmp_path, rows, axis):
    import cuda_double

    stored = {f"experts.{n}": randn(rows, 16, seed=n) for n in range(80)}
    stored["table"] = randn(999, 64)
    expected = torch.stack([stored[f"experts.{n}"].chunk(2, axis)[1] for n in range(40, 80)])
    ckpt = wl.open(write_file(tmp_path / "model.safetensors", stored))
    experts, table = torch.empty_like(expected, device="cuda"), torch.empty(999, 64)
    cuda_double.reset_counters()
    with ckpt.deferred(device="cuda") as weights:
        table.copy_(weights["table"])
        for number, expert in enumerate(experts, 40):
            expert.copy_(weights[f"experts.{number}"].chunk(2, axis)[1])
    counters = cuda_double.counters()
    assert counters["h2d_pinned_bytes"] + counters["h2d_pageable_bytes"] <= 1.05 * experts.nbytes
    assert_same(table, stored["table"])
    assert_same(experts, expected)
