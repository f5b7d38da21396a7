"""One rank's side of an update. It is staged on a thread, since a call stops the engine's loop.

Where every tensor was copied plainly into a parameter, the swappers write the new values there.
Where the engine quantises, repacks or transforms one, its own reload takes the staged tensors.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...catalog import TensorInfo
from ...checkpoint import Checkpoint, catalog_of, config_of, stored_of, stream_with
from ...checkpoint import open as open_checkpoint
from ...errors import CheckpointError, WeightLoaderError
from ...live.pristine import check_untouched
from ...live.staging import fits_in_memory, no_way_back
from ...live.swapper import LoraSwapper, stage_update
from ...lora import open_mix
from ...lora.mixing import deltas_for
from ...plan.options import LoadOptions, Tally, parse_options
from .comparison import Config, check_config, check_values, encoded_like, is_computed, pair_tensors
from .protocol import IN_MEMORY, MIXED, NewCheckpoint, NotSwappable
from .rank import Rank

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class _InPlace:
    def __init__(
        self, rank: Rank, swappers: list[LoraSwapper], new: Checkpoint, ranks: int
    ) -> None:
        self._rank = rank
        self._updates = [stage_update(swapper, new, sharers=ranks) for swapper in swappers]
        self.bytes_read = sum(update.bytes_read for update in self._updates)

    def commit(self) -> None:
        for update in self._updates:
            update.commit()
        self._rank.repack_all()

    def revert(self) -> None:
        for update in self._updates:
            update.revert()
        self._rank.repack_all()

    def settle(self) -> None:
        for update in self._updates:
            update.settle()


class _Reload:
    """Its way back is the checkpoint that the model holds now, while its files are unchanged."""

    def __init__(
        self,
        updates: "Updates",
        rank: Rank,
        new: Checkpoint,
        on_disk: Checkpoint | None,
        ranks: int,
    ) -> None:
        self._on_disk = on_disk
        self._updates, self._rank, self._new, self._old = updates, rank, new, rank.on_disk
        self._has_written, self._tally = False, Tally()
        pairs = pair_tensors(new, rank.start)
        values: dict[str, torch.Tensor] = {}
        fits = fits_in_memory(sum(info.nbytes for info in pairs.values()), ranks)
        for name, tensor in self._read(new):
            check_values(pairs[name], tensor, updates.dtype, rank.start, name)
            values |= {name: tensor} if fits else {}
        self._values = values if fits else None
        self.bytes_read = sum(self._tally.paths().values())
        if not (fits or rank.is_mixed or self._has_way_back()):
            raise no_way_back(catalog_of(new).name)

    def _read(self, checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
        """Under the names that the model started with, with the adapters that were fused then."""
        pairs = pair_tensors(checkpoint, self._rank.start)
        names: dict[str, list[str]] = {}
        for name, info in pairs.items():
            names.setdefault(info.name, []).append(name)
        options = parse_options(None, self._rank.reading | self._fusion(checkpoint))
        options = replace(options, names=tuple(names), tally=self._tally)
        with closing(stream_with(checkpoint, options)) as stream:
            yield from ((name, tensor) for key, tensor in stream for name in names[key])
        check_untouched(pairs.values())

    def _fusion(self, checkpoint: Checkpoint) -> LoadOptions:
        if not (mix := self._rank.fused_on_load):
            return {}
        adapters = open_mix({source: strength for _, source, strength in mix})
        deltas, dtype = deltas_for(adapters, stored_of(checkpoint).base), self._updates.dtype
        return {"lora": dict(adapters), "dtype": lambda i: dtype if i.name in deltas else None}

    def _has_way_back(self) -> bool:
        with suppress(CheckpointError):
            check_untouched(self._old.values() if self._old else ())
            return self._old is not None
        return False

    def commit(self) -> None:
        if self._values is None:
            check_untouched(self._new.values())
        self._has_written = True
        tensors = self._values.items() if self._values else self._read(self._new)
        self._updates.reload(tensors, self._on_disk)

    def revert(self) -> None:
        if not self._has_written:
            return
        if self._old is None or not self._has_way_back():
            raise CheckpointError("The files of the last checkpoint are gone, or have changed.")
        self._updates.reload(self._read(self._old), self._old)
        self._has_written = False

    def settle(self) -> None:
        self._values = None


@dataclass(frozen=True)
class _Staged:
    writer: _InPlace | _Reload
    version: int  # of the files, which every rank must have read alike
    before: tuple[str | None, Checkpoint | None]  # the name, and the files that hold the base
    after: tuple[str | None, Checkpoint | None]
    was_mixed: bool


class Updates:
    def __init__(
        self,
        rank: Rank,
        config: Config | None,
        dtype: torch.dtype,
        ranks: int,
        reload: Callable[..., None],
        check_reload: Callable[[], None] = lambda: None,
    ) -> None:
        """`config`: that of the start, as its file has it. `reload`: the engine's own loading."""
        self.rank, self._config, self.dtype, self._ranks = rank, config, dtype, ranks
        self._reload, self._check_reload = reload, check_reload
        self.name: str | None = None
        self.needs_reload = False  # whether more than the checkpoint's tensors has to be written
        self._staging: Future[_Staged] | None = None

    def begin(self, stage: Callable[[], _Staged]) -> None:
        self._staging = (thread := ThreadPoolExecutor(1, "weight_loader-stage")).submit(stage)
        thread.shutdown(wait=False)

    def stage_now(self, stage: Callable[[], _Staged]) -> None:
        """On this thread, where an iterator may need its device and its process groups."""
        self._staging = Future()
        try:
            self._staging.set_result(stage())
        except Exception as error:
            self._staging.set_exception(error)

    def poll(self) -> tuple[int, int] | None:
        if self._staging is not None and not self._staging.done():
            return None
        return self._staged.version, self._staged.writer.bytes_read

    @property
    def _staged(self) -> _Staged:
        if self._staging is None:
            raise WeightLoaderError("No update is staged.")
        return self._staging.result()

    def stage_files(self, new: NewCheckpoint, may_write_in_place: bool = True) -> _Staged:
        checkpoint = open_checkpoint(new.source, revision=new.revision)
        check_config(config_of(checkpoint), self._config, catalog_of(checkpoint).name)
        if new.is_temporary:
            return self.stage_tensors(new.name, checkpoint.load(), may_write_in_place)
        return self._stage(new.name, checkpoint, checkpoint, may_write_in_place)

    def stage_tensors(
        self, name: str | None, tensors: Mapping[str, torch.Tensor], may_write_in_place: bool
    ) -> _Staged:
        return self._stage(name, open_checkpoint(tensors), None, may_write_in_place)

    def _stage(
        self, name: str | None, new: Checkpoint, on_disk: Checkpoint | None, in_place: bool
    ) -> _Staged:
        rank, ranks = self.rank, self._ranks
        new = encoded_like(new, rank.start)
        on_disk = None if on_disk is None else new
        pairs = pair_tensors(new, rank.start)
        version = _version(pairs.values()) if on_disk else 0
        names = [name for name in pairs if not is_computed(name, pairs)]
        in_place = in_place and not (rank.is_mixed or self.needs_reload)
        swappers = rank.swappers_for(names) if in_place else None
        if not swappers:
            self._check_reload()
        writer = (
            _InPlace(rank, swappers, new, ranks)
            if swappers
            else _Reload(self, rank, new, on_disk, ranks)
        )
        return _Staged(writer, version, (self.name, rank.on_disk), (name, on_disk), rank.is_mixed)

    def commit(self) -> None:
        self._write(self._staged.writer.commit, self._staged.after)

    def revert(self) -> None:
        if self._staged.was_mixed:
            raise WeightLoaderError("An earlier update had left no whole model to go back to.")
        self._write(self._staged.writer.revert, self._staged.before)

    def _write(self, write: Callable[[], None], base: tuple[str | None, Checkpoint | None]) -> None:
        self.rank.is_mixed = True
        write()
        self.name, self.rank.on_disk = base
        self.rank.is_mixed = False

    def settle(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None and staging.exception() is None:
            staging.result().writer.settle()

    def check_not_under_way(self) -> None:
        if self._staging is not None:
            raise NotSwappable("An update is under way. Wait for it to end.")

    def hand_over(self) -> None:
        """Before weights arrive over many calls, from a trainer that knows nothing of adapters."""
        self.check_not_under_way()
        if self.rank.is_mixed:
            raise NotSwappable(MIXED)
        if self.rank.active:
            raise NotSwappable("An adapter is fused into the model. Swap to the base first.")
        self.rank.forget_base()
        self.name = IN_MEMORY

    def reload_parameters(self, tensors: NamedTensors) -> None:
        """Takes tensors that are sharded and packed already, which no checkpoint can vouch for."""
        self.name = IN_MEMORY
        self.reload(tensors, None, is_checkpoint_format=False)

    def reload(self, tensors: NamedTensors, on_disk: Checkpoint | None, **options: Any) -> None:
        with self.rank.reloading(on_disk):
            self._reload(tensors, **options)
        self.needs_reload = False


def _version(infos: Iterable[TensorInfo]) -> int:
    files = sorted({info.file for info in infos})
    stamps = [
        (stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, filter(os.path.isfile, files))
    ]
    return zlib.crc32(repr(stamps).encode())
