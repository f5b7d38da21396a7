"""The front door: open a checkpoint, then load, stream or plan it, or fill a model from it."""

from __future__ import annotations

from collections.abc import Generator, ItemsView, Iterator, Mapping, ValuesView
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from .catalog import Catalog, TensorInfo
from .deferred import Deferred, deferring
from .execute import Executor
from .fill.filling import LoadReport, fill
from .fill.match import Matcher
from .fill.restack import restack
from .formats import Layer, Overlays, read_catalog, resolve_layers
from .layouts import Quantisation
from .lora.base import Base, Stored, of_checkpoint, read_config
from .lora.loading import AdaptedCatalog, Fuser
from .plan.load_plan import Plan, plan_load
from .plan.moves import Moves, sparing_keras_scales, to_new_tensors, warn_of_lost_scales
from .plan.options import LoadOptions, Options, Prefix, load_options, parse_options
from .plan.selection import rename, select
from .plan.shares import plan_share
from .recoding import Recodings
from .sources import Location
from .target import Model
from .target.ties import warn_of_untying

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Checkpoint(Mapping[str, TensorInfo]):
    """An open checkpoint: a mapping from names to `TensorInfo`, in read order.

    It holds no descriptor and no thread, so it can be used from several threads at once and after
    a fork. After a load onto a GPU it keeps its pinned memory, until it is closed or dropped. Get
    one from `open`.
    """

    def __init__(self, location: Location, catalog: Catalog) -> None:
        self._location, self._catalog = location, catalog
        self._fuser = Fuser(catalog, location)
        self._recodings = Recodings(catalog, location, Matcher(catalog), self._fuser)
        self._executor = Executor()
        self._closed = False

    def __getitem__(self, name: str) -> TensorInfo:
        return self._catalog.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.tensors)

    def __len__(self) -> int:
        return len(self._catalog.tensors)

    # Mapping's own views look each name up again, which is a fifth of the time to open.
    def items(self) -> ItemsView[str, TensorInfo]:
        return self._catalog.tensors.items()

    def values(self) -> ValuesView[TensorInfo]:
        return self._catalog.tensors.values()

    def __repr__(self) -> str:
        return f"<Checkpoint {self._catalog.name!r}: {len(self):,} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuses further loads. Loaded tensors, and streams under way, are not affected."""
        self._closed = True
        self._fuser.forget()
        self._recodings.forget()
        self._executor.close()

    @property
    def metadata(self) -> dict[str, str]:
        """The files' own string metadata. Where they disagree, the last file wins."""
        return dict(self._catalog.metadata)

    def load(
        self, prefix: Prefix = None, **options: Unpack[LoadOptions]
    ) -> dict[str, torch.Tensor]:
        """Loads the selected tensors."""
        with load_options(prefix, options) as parsed:
            return self._executor.load(self._moves(parsed, warn=True), parsed)

    def stream(
        self, prefix: Prefix = None, **options: Unpack[LoadOptions]
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Yields (name, tensor) in read order, reading ahead within `staging_bytes`."""
        with load_options(prefix, options) as parsed:
            return self._executor.stream(self._moves(parsed, warn=True), parsed)

    def plan(self, prefix: Prefix = None, **options: Unpack[LoadOptions]) -> Plan:
        """Says what `load` would read and return, without reading any tensor data."""
        parsed = parse_options(prefix, options)
        moves = self._moves(parsed)
        plan = plan_load(moves, parsed) if parsed.group is None else plan_share(moves, parsed)
        return replace(plan.summary(), output_bytes=sum(moves.sizes))

    def load_into(
        self,
        model: Model,
        prefix: Prefix = None,
        *,
        strict: bool = True,
        skip_mismatch: bool = False,
        **options: Unpack[LoadOptions],
    ) -> LoadReport:
        """Fills a Module, or a dict of views, in place. Everything is checked before any write."""
        with load_options(prefix, options) as parsed:
            self._check_open()
            found, deltas = self._recodings.adapt_match(model, parsed)
            with found.target.untying(deltas):
                return fill(self._executor, found, deltas, parsed, strict, skip_mismatch)

    @contextmanager
    def deferred(self, prefix: Prefix = None, **options: Unpack[LoadOptions]) -> Iterator[Deferred]:
        """Gives placeholders for an engine's own loading code, and runs its copies as one plan."""
        with load_options(prefix, options) as parsed, defer_with(self, parsed, True) as weights:
            yield weights

    def _moves(self, options: Options, warn: bool = False) -> Moves:
        """`warn`: the tensors go to a user, who must see to it that the model is untied."""
        self._check_open()
        catalog, deltas, untied = self._catalog, {}, []
        if options.lora is not None or options.dequantize or options.quantize:
            adapted = self._recodings.adapt_catalog(options)
            catalog, deltas, untied = adapted.catalog, adapted.deltas, adapted.untied
        infos, names = rename(select(catalog, options), options)
        if warn and untied and any(info.name in untied for info in infos):
            warn_of_untying(catalog.name, sorted(untied))
        moves = to_new_tensors(infos, names, sparing_keras_scales(options, catalog), deltas)
        warn_of_lost_scales(moves, options, catalog)
        return moves

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the checkpoint {self._catalog.name} is closed")


# What the layers above need of a checkpoint, and users do not.


def catalog_of(checkpoint: Checkpoint) -> Catalog:
    return checkpoint._catalog


def config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config.json beside it; empty if there is none."""
    return read_config(checkpoint._location)


def stored_of(checkpoint: Checkpoint, model: Model | None = None) -> Stored:
    """The checkpoint as the base of an adapter, under the names that `model` has for it."""
    if found := restack(checkpoint._catalog, model):
        return of_checkpoint(found.catalog, checkpoint._location)
    return checkpoint._fuser.stored


def adapter_base_of(checkpoint: Checkpoint) -> Base:
    """What a load binds adapters to: the unquantised model, wherever it can be decoded."""
    return checkpoint._recodings.adapter_base


def adapted_of(checkpoint: Checkpoint, options: Options) -> AdaptedCatalog:
    """The tensors that a load with these options chooses from, and their deltas."""
    return checkpoint._recodings.adapt_catalog(options)


def quantisation_of(checkpoint: Checkpoint, stored: Stored | None = None) -> Quantisation:
    """Under the names of `stored`, which `stored_of` gave."""
    recodings = checkpoint._recodings
    return recodings.quantisation if stored is None else recodings.quantisation_of(stored)


def with_tensors(
    checkpoint: Checkpoint, tensors: dict[str, TensorInfo], quantisation: Quantisation
) -> Checkpoint:
    """The same source, as if it had been converted to these tensors."""
    made = Checkpoint(checkpoint._location, replace(checkpoint._catalog, tensors=tensors))
    made._recodings.quantisation = quantisation
    return made


def stream_with(
    checkpoint: Checkpoint, options: Options
) -> Generator[tuple[str, torch.Tensor], None, None]:
    """As `Checkpoint.stream`, for a caller that reads the options' tally afterwards."""
    return checkpoint._executor.stream(checkpoint._moves(options), options)


def defer_with(
    checkpoint: Checkpoint, options: Options, warn: bool = False
) -> AbstractContextManager[Deferred]:
    """As `Checkpoint.deferred`, likewise."""
    return deferring(checkpoint._executor, checkpoint._moves(options, warn), options)


def open(
    source: Layer,
    overlays: Overlays = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Opens a file, a folder, a hub id, a URL or a dict of tensors. Only headers are read.

    The tensors of each overlay replace those before it. `revision` is that of a hub id.
    """
    location, *over = resolve_layers(source, overlays, revision, storage_options)
    return Checkpoint(location, read_catalog(location, over))


def load(
    source: Layer,
    prefix: Prefix = None,
    *,
    overlays: Overlays = (),
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[LoadOptions],
) -> dict[str, torch.Tensor]:
    """Opens a checkpoint, loads the selected tensors, and closes it."""
    with (
        load_options(prefix, options) as parsed,
        open(source, overlays, revision, storage_options) as checkpoint,
    ):
        return checkpoint._executor.load(checkpoint._moves(parsed, warn=True), parsed)
