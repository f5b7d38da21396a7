"""One update of a base, in steps: stage → commit → revert, only after a failure → settle."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from ..catalog import Catalog, TensorInfo
from ..delta import Delta
from ..errors import CheckpointError, DeviceError, MismatchError, format_names
from ..layouts import Quantisation
from ..plan.options import Options
from .encodings import as_stored
from .matching import match
from .pristine import Origin, check_untouched
from .staging import Side, no_way_back, stage, way_back
from .weights import Weights


class Adapters(Protocol):
    """The active ones. A DoRA across ranks has norms that belong to one base."""

    def deltas(self, new: Mapping[str, TensorInfo] | None) -> dict[str, Delta]:
        """For the base in the model, or for the other one, of which these tensors differ."""

    def switch_base(self) -> None: ...

    def forget_norms(self) -> None: ...


class Update:
    """Making one stages it, beside requests and swaps. `commit` and `revert` must run alone."""

    def __init__(
        self,
        weights: Weights,
        lock: threading.Lock,
        adapters: Adapters,
        catalog: Catalog,
        quantisation: Quantisation,
        options: Options,
        partial: bool,
        sharers: int,
    ) -> None:
        self._weights, self._lock, self._adapters = weights, lock, adapters
        self._catalog, self._quantisation, self._options = catalog, quantisation, options
        self._partial, self._sharers = partial, sharers
        self._has_written = self._is_committed = False
        self._stage()

    @property
    def bytes_read(self) -> int:
        return sum(self._options.tally.paths().values())

    @property
    def has_way_back(self) -> bool:
        return self._old is not None

    def _stage(self) -> None:
        weights, options, sharers = self._weights, self._options, self._sharers
        with self._lock:
            self._revision, self._kept, lost = weights.revision, weights.kept, weights.lost
            moves, infos = match(
                self._catalog,
                self._quantisation,
                weights.model,
                weights.parts,
                options,
                self._partial,
            )
            old_infos = weights.parts.infos
        self._infos = {name: as_stored(info) for name, info in infos.items()}
        self._views = {move.name: move.into for move in moves if move.into is not None}
        if left := sorted(lost - self._views.keys()):
            raise MismatchError(
                f"{self._catalog.name} lacks {format_names(left)}, which a failed update has left "
                "half written. Update from a whole checkpoint."
            )
        # The caller's own tensors are not held on to.
        in_files = {n: info for n, info in self._infos.items() if not Origin(info).is_in_memory}
        staged = stage(moves, self._kept, weights.keep, options, sharers)
        self._new = Side(staged, old_infos | in_files)
        self._old: Side | None = None
        if not lost:  # or else there is nothing to go back to
            on_disk = {
                m.name: Origin(old_infos[m.name], m.part) for m in moves if m.name in old_infos
            }
            back = way_back(self._views, self._kept, on_disk, options, sharers)
            self._old = None if back is None else Side(back, old_infos)
            self._check_way_back()
        with self._lock:
            self._adapters.deltas(self._infos)  # so that a DoRA's norms are not taken in the pause

    def _check_way_back(self) -> None:
        try:
            check_untouched(o.info for o in (self._old.origins.values() if self._old else ()))
        except CheckpointError:
            self._old = None
        if self._old is None and not self._new.is_in_memory and not self._weights.lost:
            raise no_way_back(self._catalog.name)

    def commit_or_revert(self) -> None:
        try:
            self.commit()
        except BaseException as error:
            if self._has_written and self._old is None and self._new.is_in_memory:
                self.commit()  # with no way back, the way out is forward
                if isinstance(error, Exception):
                    return
            else:
                self.revert()
            raise

    def commit(self) -> None:
        """It can be called again after it has failed."""
        while not self._is_committed:
            with self._lock:
                if self._has_written or self._revision == self._weights.revision:
                    return self._commit()
            # An adapter was added, or the model changed, since it was staged.
            self._new, self._old = Side({}, {}), None
            self._adapters.forget_norms()
            self._stage()
        return None

    def _commit(self) -> None:
        self._check_way_back()
        deltas, revision = self._adapters.deltas(self._infos), self._weights.revision
        try:
            self._write(self._new, deltas)
        finally:
            self._is_committed = self._weights.revision != revision
            self._has_written = self._is_committed or bool(self._weights.lost)
            if self._is_committed:
                self._adapters.switch_base()

    def revert(self) -> None:
        """Raises if the model is not as it was before."""
        with self._lock:
            if not self._has_written:
                return
            if self._old is None:
                self._weights.check_not_lost()
                raise DeviceError("Host memory had no room for a snapshot of the old weights.")
            if self._is_committed:
                self._adapters.switch_base()
                self._is_committed = False
            try:
                self._write(self._old, self._adapters.deltas(None))
            except Exception:
                self._weights.check_not_lost()
                raise
            self._has_written, self._revision = False, self._weights.revision

    def _write(self, base: Side, deltas: dict[str, Delta]) -> None:
        try:
            self._weights.rebase(self._views, base, deltas)
        except BaseException as error:
            self._weights.why_lost = f"{type(error).__name__}: {error}"
            raise

    def settle(self) -> list[object]:
        """Requests may run meanwhile. Returns what was staged: dropping that frees it."""
        spent: list[object] = [self._new, self._old, self._kept]
        self._new, self._old = Side({}, {}), None
        # If it fails, the pristine values stay where they were staged, and serve as well.
        with self._lock, suppress(DeviceError):
            if self._is_committed:
                self._weights.refill(self._kept)
        self._kept = {}
        return spent
