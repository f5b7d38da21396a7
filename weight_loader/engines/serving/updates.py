"""One rank's side of an update. It is staged on a thread, since a call stops the engine's loop.

Where every tensor was copied plainly into a parameter, the swappers write the new values there.
Where the engine quantises, repacks or transforms one, its own reload takes the staged tensors.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import compress

import torch

from ...catalog import TensorInfo
from ...checkpoint import Checkpoint, catalog_of, config_of
from ...checkpoint import open as open_checkpoint
from ...errors import WeightLoaderError
from ...live.swapper import LoraSwapper, stage_update
from .comparison import Config, check_config, encoded_like, is_computed, pair_tensors
from .protocol import IN_MEMORY, MIXED, NewCheckpoint, NotSwappable
from .rank import Rank
from .reloading import NamedTensors as NamedTensors
from .reloading import Reload, Reloader
from .swaps import Swaps, off_the_loop


class _InPlace:
    """What no request reads is written, and packed, before the pause, if it has a way back."""

    def __init__(
        self, rank: Rank, swappers: list[LoraSwapper], new: Checkpoint, ranks: int
    ) -> None:
        self._rank = rank
        self._updates = [stage_update(swapper, new, sharers=ranks) for swapper in swappers]
        self.bytes_read = sum(update.bytes_read for update in self._updates)
        idle = list(compress(self._updates, map(rank.is_idle, swappers)))
        self._ahead = idle if all(update.has_way_back for update in idle) else []
        try:
            for update in self._ahead:
                update.commit()
            if self._ahead:
                rank.pack_all_ahead()
        except BaseException:
            self.settle()
            raise

    def commit(self) -> None:
        self._ahead = []
        for update in self._updates:
            update.commit()
        self._rank.repack_all()

    def revert(self) -> None:
        self._rank.take_back()
        for update in self._updates:
            update.revert()
        self._rank.repack_all()

    def settle(self) -> list[object]:
        try:
            for update in self._ahead:
                update.revert()
        except BaseException:
            self._rank.is_mixed = True  # the packed layers still serve, but no swap can start here
            raise
        finally:
            self._rank.take_back()
        return [update.settle() for update in self._updates]


@dataclass(frozen=True)
class _Staged:
    writer: _InPlace | Reload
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
        self._reloader = Reloader(rank, dtype, ranks, reload, check_reload)
        self.swaps = Swaps(self._reloader)
        self.name: str | None = None
        self.needs_reload = False  # whether more than the checkpoint's tensors has to be written
        self.failure: str | None = None  # why the engine's own reload has left a mixture
        self._staging: Future[_Staged] | None = None
        self._freeing: list[Future[None]] = []

    def begin(self, stage: Callable[[], _Staged]) -> None:
        self._staging = off_the_loop(stage)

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
        wait(self._freeing)  # or the last update's memory would count as taken
        new = encoded_like(new, rank.start)
        on_disk = None if on_disk is None else new
        pairs = pair_tensors(new, rank.start)
        version = _version(pairs.values()) if on_disk else 0
        names = [name for name in pairs if not is_computed(name, pairs)]
        in_place = in_place and not (rank.is_mixed or self.needs_reload)
        swappers = rank.swappers_for(names) if in_place else None
        writer = (
            _InPlace(rank, swappers, new, ranks)
            if swappers
            else Reload(self._reloader, new, on_disk, rank.fused_on_load)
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
        self.rank.is_mixed = self.needs_reload = False
        self.failure = None

    def settle(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None and staging.exception() is None:
            # Unpinning and unmapping gigabytes would stop the engine's loop a second time.
            self._freeing = [off_the_loop(staging.result().writer.settle().clear)]

    def check_not_under_way(self) -> None:
        self.swaps.wait()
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
        self._reloader.reload(tensors, None, is_checkpoint_format=False)
        self.needs_reload = False


def _version(infos: Iterable[TensorInfo]) -> int:
    files = sorted({info.file for info in infos})
    stamps = [
        (stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, filter(os.path.isfile, files))
    ]
    return zlib.crc32(repr(stamps).encode())
