"""Carries deltas between a checkpoint's tensors and those that transformers stacks them into."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..box import Box, Shape
from ..delta import Delta
from ..errors import AdapterError, quote
from ..target.transformers import Conversion


@dataclass(frozen=True)
class _Share:
    """A box of one tensor, which is a box of another."""

    name: str
    source: Box
    box: Box
    is_transposed: bool  # in its last two axes


def carry(
    deltas: Mapping[str, Delta],
    conversion: Conversion,
    shapes: tuple[Mapping[str, Shape], Mapping[str, Shape]],
    to_model: bool,
) -> tuple[dict[str, Delta], dict[str, str]]:
    """The deltas under the other side's names, and the old name of each that was only renamed.

    `shapes` are those of the side that they come from, and of the other.
    """
    renamed, shares, left = {}, defaultdict(list), set(deltas)
    for name, converted in conversion.items():
        if not (
            changed := [old for old in (converted.keys if to_model else [name]) if old in deltas]
        ):
            continue
        left.difference_update(changed)
        if converted.is_as_stored:
            renamed[name if to_model else converted.keys[0]] = changed[0]
        elif converted.blocks is None:
            raise _not_carried(changed[0])
        for block in converted.blocks or ():
            last = tuple(range(len(block.source)))[-2:]
            if block.axes[-2:] not in (last, last[::-1]):
                raise _not_carried(changed[0])
            is_transposed = block.axes[-2:] != last
            if not to_model:
                shares[block.key].append(_Share(name, block.box, block.source, is_transposed))
            elif block.key in deltas:
                shares[name].append(_Share(block.key, block.source, block.box, is_transposed))
    if left:
        raise _not_carried(min(left))
    carried = {new: deltas[old] for new, old in renamed.items()}
    for name, own in shares.items():
        parts = [(share, _part(deltas[share.name], shapes[0][share.name], share)) for share in own]
        carried[name] = _joined(parts, shapes[1][name])
    return carried, renamed


def _not_carried(name: str) -> AdapterError:
    return AdapterError(
        f"The adapter changes {quote(name)}, which transformers ties or rearranges as it loads, in "
        "a way that only it can follow. To fuse it, use from_pretrained."
    )


def _part(delta: Delta, shape: Shape, share: _Share) -> tuple[torch.Tensor, torch.Tensor]:
    """The share's factors, with one pair for each expert."""
    up, down = delta.up, delta.down
    is_plain = sum(tensor is not None for tensor in delta.tensors) == 2
    if up is None or down is None or not is_plain or up.dim() != max(2, len(shape)):
        raise _not_carried(share.name)
    if len(share.box) > 3 or (len(shape) == 1) != (len(share.box) == 1):
        raise _not_carried(share.name)
    if len(shape) == 1:  # a vector is one row
        return up[None], down[None, :, share.source[0]]
    *experts, rows, columns = share.source
    up, down = (factor[experts[0]] if experts else factor[None] for factor in (up, down))
    up, down = up[:, rows], down[:, :, columns]
    return (down.mT, up.mT) if share.is_transposed else (up, down)


def _joined(parts: list[tuple[_Share, tuple[torch.Tensor, torch.Tensor]]], shape: Shape) -> Delta:
    """Each part of a matrix gets ranks of its own, and is zero outside its box."""
    experts, rows, columns = (1, 1, *shape)[-3:]
    used, places = [0] * experts, []
    for share, (up, _) in parts:
        own, *sides = (slice(0, 1), slice(0, 1), *share.box)[-3:]
        start = max(used[own])
        used[own] = [start + up.shape[-1]] * len(used[own])
        places.append((own, slice(start, start + up.shape[-1]), *sides))
    like = parts[0][1][0]
    ups = like.new_zeros(experts, rows, max(used))
    downs = like.new_zeros(experts, max(used), columns)
    for (own, ranks, height, width), (_, (up, down)) in zip(places, parts, strict=True):
        ups[own, height, ranks], downs[own, ranks, width] = up, down
    return Delta.of(ups, downs) if len(shape) == 3 else Delta.of(ups[0], downs[0])
