"""quant_method "mxfp4": gpt-oss's experts, which the unquantised model holds transposed."""

from collections.abc import Iterator
from fractions import Fraction

import torch

from ..encoding import E2M1, Component, Encoded, Encoding, Role, per_block
from .tensors import E8M0, ONE, Config, Tensors, along, misfit, required

_ENCODING = Encoding("gpt-oss MXFP4", E2M1, (1, 32))


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    for stored, codes in tensors.items():
        if not stored.endswith(("_blocks", ".blocks")) or codes.dtype is not torch.uint8:
            continue
        if len(codes.shape) != 4 or codes.shape[3] != 16 or 0 in codes.shape:
            raise misfit(codes, "[experts, rows, blocks, 16]")
        experts, rows, columns = stack = (*codes.shape[:2], codes.shape[2] * 32)
        scales = required(tensors, stored.removesuffix("blocks") + "scales", codes)
        packed = (experts, rows, columns // 2)
        components: dict[Role, Component] = {
            "codes": Component(codes, torch.uint8, packed, (ONE, Fraction(1, 2))),
            "scales": along(scales, E8M0, stack, per_block(_ENCODING.block)),
        }
        name = stored[: -len("_blocks")]
        yield Encoded(name, (experts, columns, rows), _ENCODING, components, turned=True)
