"""Deltas on a GPU: their factors, and the tables that fuse them."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..delta import Delta
from ..kernels import fuse

_Uploaded = TypeVar("_Uploaded")


class Uploads:
    """Copies on GPUs that last as long as the object on the host that each was made for."""

    def __init__(self) -> None:
        self._kept = WeakIdKeyDictionary()

    def delta(self, delta: Delta, place: torch.device, keep: bool) -> fuse.DeviceDelta:
        dtype, terms = fuse.common_dtype(delta), []
        for factors, strength in delta.terms:
            up, down = self._get(factors, (place, dtype), keep, fuse.upload, factors, dtype, place)
            terms.append((up, down, factors.scale, strength))
        row_scale, column_scale = (
            None if scale is None else self._get(scale, place, keep, _upload, scale, place)
            for scale in (delta.row_scale, delta.column_scale)
        )
        return fuse.DeviceDelta(terms, row_scale, column_scale)

    def table(
        self, table: fuse.Table, owner: object, place: torch.device, keep: bool
    ) -> torch.Tensor:
        """It is found by its entries, which hold every address, so it cannot be stale."""
        key = place, table.entries.tobytes()
        return self._get(owner, key, keep, lambda: _upload(torch.from_numpy(table.words()), place))

    def _get(
        self, owner: object, key: Hashable, keep: bool, make: Callable[..., _Uploaded], *given: Any
    ) -> _Uploaded:
        found: _Uploaded | None = self._kept.get(owner, {}).get(key)
        if found is None:
            found = make(*given)
            if keep:
                self._kept.setdefault(owner, {})[key] = found
        return found


def _upload(tensor: torch.Tensor, place: torch.device) -> torch.Tensor:
    return tensor.to(place, non_blocking=True)
