"""An engine's own reload: the way into layers that it quantises, repacks or transforms.

It takes a whole checkpoint, so the adapters of such layers are fused as that is read.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...checkpoint import Checkpoint, adapted_of, catalog_of, stored_of, stream_with
from ...errors import CheckpointError
from ...live.pristine import check_untouched
from ...live.staging import fits_in_memory, no_way_back
from ...plan.options import LoadOptions, Tally, parse_options
from .comparison import check_ties, check_values, pair_tensors
from .rank import Opened, Rank

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def fusing(checkpoint: Checkpoint, adapters: list[Opened], dtype: torch.dtype) -> LoadOptions:
    """Options that fuse the adapters as it is read. Floats are rounded once, to `dtype`."""
    if not adapters:
        return {}
    lora = {one.adapter: one.strength for one in adapters}
    deltas = adapted_of(checkpoint, parse_options(None, {"lora": lora})).deltas
    stored_of(checkpoint).base.ties.check_kept(deltas)
    return {"lora": lora, "dtype": lambda info: dtype if info.name in deltas else None}


@dataclass(frozen=True)
class Reloader:
    rank: Rank
    dtype: torch.dtype
    ranks: int
    write: Callable[..., None]  # the engine's own loading
    check: Callable[[], None]  # raises where that cannot be used

    def reload(self, tensors: NamedTensors, on_disk: Checkpoint | None, **options: Any) -> None:
        with self.rank.reloading(on_disk):
            self.write(tensors, **options)


class Reload:
    """Its way back is the checkpoint that the model holds now, while its files are unchanged."""

    def __init__(
        self,
        reloader: Reloader,
        new: Checkpoint,
        on_disk: Checkpoint | None,
        adapters: list[Opened],
    ) -> None:
        reloader.check()
        self._reloader, self._rank, self._on_disk = reloader, (rank := reloader.rank), on_disk
        self._new, self._adapters = new, adapters
        self._old, self._old_adapters = rank.on_disk, rank.fused_on_load
        self.has_written, self._tally = False, Tally()
        pairs = pair_tensors(new, rank.start)
        check_ties(new, rank.start)
        values: dict[str, torch.Tensor] = {}
        fits = fits_in_memory(sum(info.nbytes for info in pairs.values()), reloader.ranks)
        for name, tensor in self._read(new, adapters):
            check_values(pairs[name], tensor, reloader.dtype, rank.start, name)
            values |= {name: tensor} if fits else {}
        self._values = values if fits else None
        self.bytes_read = sum(self._tally.paths().values())
        if not (fits or rank.is_mixed or self._has_way_back()):
            raise no_way_back(catalog_of(new).name)

    def _read(
        self, checkpoint: Checkpoint, adapters: list[Opened]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Under the names that the model started with."""
        pairs = pair_tensors(checkpoint, self._rank.start)
        names: dict[str, list[str]] = {}
        for name, info in pairs.items():
            names.setdefault(info.name, []).append(name)
        options = parse_options(
            None, self._rank.reading | fusing(checkpoint, adapters, self._reloader.dtype)
        )
        options = replace(options, names=tuple(names), tally=self._tally)
        with closing(stream_with(checkpoint, options)) as stream:
            yield from ((name, tensor) for key, tensor in stream for name in names[key])
        check_untouched(pairs.values())

    def _has_way_back(self) -> bool:
        with suppress(CheckpointError):
            check_untouched(self._old.values() if self._old else ())
            return self._old is not None
        return False

    def commit(self) -> None:
        if self._values is None:
            check_untouched(self._new.values())
        self.has_written = True
        tensors = self._values.items() if self._values else self._read(self._new, self._adapters)
        self._reloader.reload(tensors, self._on_disk)
        self._rank.fused_on_load = self._adapters

    def revert(self) -> None:
        if not self.has_written:
            return
        if self._old is None or not self._has_way_back():
            raise CheckpointError("The files of the last checkpoint are gone, or have changed.")
        self._reloader.reload(self._read(self._old, self._old_adapters), self._old)
        self._rank.fused_on_load, self.has_written = self._old_adapters, False

    def settle(self) -> list[object]:
        values, self._values = self._values, None
        return [values]
