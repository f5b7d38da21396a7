import pytest
import torch

from tests.support import random_bits
from weight_loader.bits import as_bytes, is_finite, not_finite, same_bits

DTYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex128]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bits_are_compared_whatever_the_dtype_and_strides(dtype, device):
    stored = random_bits((3, 1, 5), dtype)
    strided = stored.permute(2, 1, 0).contiguous().permute(2, 1, 0).to(device)
    assert same_bits(stored, strided)
    assert as_bytes(strided) == stored.view(torch.uint8).numpy().tobytes()
    assert same_bits(stored[:1, :, 0], strided[:1, :, 0]) and same_bits(stored[:0], strided[:0])
    other = stored.clone()
    other.view(torch.uint8)[-1, -1, -1] ^= 1
    assert not same_bits(other, strided)
    assert not same_bits(stored.view(5, 1, 3), stored)


def test_a_nan_is_itself_and_the_two_zeros_differ():
    nan, zero = torch.tensor(float("nan")), torch.tensor(0.0)
    assert same_bits(nan, nan.clone()) and not same_bits(zero, -zero)


def test_a_lazy_conjugate_counts_by_its_values():
    values = torch.tensor([1 + 2j])
    assert same_bits(values.conj(), torch.tensor([1 - 2j]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("odd", ["nan", "inf", "-inf"])
def test_one_value_that_is_not_finite_is_found(dtype, odd):
    values = torch.ones(100, dtype=dtype)
    assert is_finite(values)
    values[37] = float(odd)
    assert not is_finite(values)


@pytest.mark.parametrize("kind", ["e4m3fn", "e5m2", "e4m3fnuz", "e8m0fnu"])
def test_every_8_bit_code_is_finite_where_torch_says_so(kind, device):
    edges = [0, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0xFB, 0xFC, 0xFE, 0xFF]
    codes = torch.tensor(range(256) if device.type == "cpu" else edges, dtype=torch.uint8)
    values = torch.stack([codes * 0, codes], 1).view(getattr(torch, f"float8_{kind}"))
    expected = (~values.float().isfinite().all(1)).nonzero().flatten().tolist()
    rows = {"empty": values[:0], "integers": codes} | dict(enumerate(values.to(device)))
    assert not_finite(rows) == expected
