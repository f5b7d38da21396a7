"""Quick fingerprints of tensors, so that every trial's result can be checked."""

import zlib
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import torch

Digests = Mapping[str, str]

_ROW_WORDS = 512


def raw_bytes(tensor: torch.Tensor) -> npt.NDArray[np.uint8]:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def digest(tensor: torch.Tensor) -> str:
    """Dtype, shape and a checksum of the bytes.

    Summing rows and columns of words runs at the speed of memory, which a CRC of every byte does
    not, and unlike one sum it notices data that is in the wrong place.
    """
    data = raw_bytes(tensor)
    whole = data.size - data.size % (_ROW_WORDS * 8)
    words = data[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
    crc = 0
    for part in (words.sum(axis=0), words.sum(axis=1), data[whole:]):
        crc = zlib.crc32(part.data, crc)
    return f"{tensor.dtype} {list(tensor.shape)} {crc:08x}"


def digest_all(tensors: Mapping[str, torch.Tensor]) -> Digests:
    return {name: digest(tensor) for name, tensor in tensors.items()}


def difference(actual: Digests, expected: Digests) -> str | None:
    """What is wrong with `actual`, in a line; None if nothing is."""
    wrong = [name for name in {**expected, **actual} if actual.get(name) != expected.get(name)]
    if not wrong:
        return None
    name = wrong[0]
    found, wanted = actual.get(name, "absent"), expected.get(name, "absent")
    return f"{len(wrong)} of {len(expected)} tensors differ; {name} is {found}, not {wanted}"
