"""A DTensor as a destination: which boxes of the whole tensor this rank's shard holds."""

import sys
from itertools import pairwise, product
from typing import Any

import torch

from ..box import Box


def is_dtensor(tensor: object) -> bool:
    # Importing it takes most of a second, and whoever has one has done that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard. Any other tensor is its own."""
    own: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return own


def shards(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    module = sys.modules.get("torch.distributed.tensor")
    if module and any(
        issubclass(kind, module.DTensor) for kind in set(map(type, tensors.values()))
    ):
        return {name: local(tensor) for name, tensor in tensors.items()}
    return dict(tensors)


def device_of(tensor: Any) -> torch.device:
    """This rank's device in the mesh."""
    return torch.empty(0, device=tensor.device_mesh.device_type).device


def obstacle(tensor: Any) -> str | None:
    """Why the shard's values cannot be taken from the whole tensor, if they cannot."""
    for placement in tensor.placements:
        if not (placement.is_replicate() or hasattr(placement, "_split_tensor")):
            return f"a DTensor placed as {placement}. Redistribute it to shards or replicas first"
    shape = [len(axis) for axis in _indices(tensor)]
    if (own := local(tensor)).shape != tuple(shape) and (own.numel() or all(shape)):
        return (
            f"a DTensor whose shard has shape {list(own.shape)}, though its placements give "
            f"{shape}. Pass each rank's to_local() view, and its part as slices="
        )
    return None


def boxes(tensor: Any) -> list[tuple[Box, Box]]:
    """Each box of the whole tensor that the shard holds, and where in the shard it lies.

    A strided shard, such as a rank's part of both halves of gate_up, has several.
    """
    return [
        (Box(whole for whole, _ in runs), Box(own for _, own in runs))
        for runs in product(*map(_runs, _indices(tensor)))
    ]


def _indices(tensor: Any) -> list[torch.Tensor]:
    """For each dimension, the indices that this rank holds: torch splits them as it would values.

    Its own offset and size for a shard are wrong for one that is not a single block.
    """
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # this rank is not in the mesh
        return [torch.empty(0, device="cpu")]
    indices = [torch.arange(size, device="cpu") for size in tensor.shape]
    for placement, count, rank in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if not placement.is_replicate() and len(held := indices[placement.dim]):
            shape = [1] * tensor.dim()
            shape[placement.dim] = len(held)
            shards, _ = placement._split_tensor(held.view(shape), count, with_padding=False)
            indices[placement.dim] = shards[rank].flatten()
    return indices


def _runs(indices: torch.Tensor) -> list[tuple[slice, slice]]:
    gaps = (indices.diff() != 1).nonzero().flatten() + 1
    return [
        (slice(int(indices[start]), int(indices[stop - 1]) + 1, 1), slice(start, stop, 1))
        for start, stop in pairwise([0, *gaps.tolist(), len(indices)])
    ]


def from_boxes(like: Any, values: list[torch.Tensor]) -> torch.Tensor:
    """A new DTensor, placed as `like`, from the values of each of its `boxes`."""
    if len(values) == 1:
        shard = values[0].reshape(local(like).shape)
    else:
        shard = values[0].new_empty(local(like).shape)
        for (_, own), part in zip(boxes(like), values, strict=True):
            shard[own] = part
    made: torch.Tensor = type(like).from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return made
