"""The front door: open a checkpoint, then load, stream or plan it, or fill a model from it."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .catalog import Catalog, TensorInfo
from .formats import Layer, Overlays, read_catalog, resolve_layers
from .lora import open_mix
from .lora.loading import adapt_catalog, adapt_match
from .lora.ties import warn_of_untying
from .pipeline import run
from .pipeline.destinations import Destinations, Model
from .pipeline.fill import LoadReport, fill, match
from .pipeline.jobs import Job, new_tensor_jobs
from .pipeline.options import LoadOptions, Options, Prefix, load_options, parse_options
from .pipeline.selection import rename, select
from .sources import Location

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Checkpoint(Mapping[str, TensorInfo]):
    """An open checkpoint: a mapping from names to `TensorInfo`, in read order.

    It holds no descriptor and no thread, so it can be used from several threads at once and after
    a fork. Get one from `open`.
    """

    def __init__(self, location: Location, catalog: Catalog) -> None:
        self._location, self._catalog = location, catalog
        self._closed = False

    def __getitem__(self, name: str) -> TensorInfo:
        return self._catalog.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.tensors)

    def __len__(self) -> int:
        return len(self._catalog.tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._catalog.name!r}: {len(self):,} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Refuses further loads. Loaded tensors, and streams under way, are not affected."""
        self._closed = True

    @property
    def metadata(self) -> dict[str, str]:
        """The files' own string metadata. Where they disagree, the last file wins."""
        return dict(self._catalog.metadata)

    def load(
        self, prefix: Prefix = None, **options: Unpack[LoadOptions]
    ) -> dict[str, torch.Tensor]:
        """Loads the selected tensors."""
        with load_options(prefix, options) as parsed:
            return self._load(parsed)

    def stream(
        self, prefix: Prefix = None, **options: Unpack[LoadOptions]
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        """Yields (name, tensor) in read order, reading ahead within `staging_bytes`."""
        with load_options(prefix, options) as parsed:
            return self._stream(parsed, warn=True)

    def plan(self, prefix: Prefix = None, **options: Unpack[LoadOptions]) -> run.Plan:
        """Says what `load` would read and return, without reading any tensor data."""
        parsed = parse_options(prefix, options)
        return run.estimate(self._jobs(parsed), parsed)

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
            destinations = Destinations(model)
            found = match(self._catalog, destinations, parsed)
            fill_with = partial(fill, strict=strict, skip_mismatch=skip_mismatch)
            if not (mix := open_mix(parsed.lora)):
                return fill_with(found, destinations, parsed)
            is_rank = parsed.slices is not None
            adapted = adapt_match(self._catalog, self._location, mix, found, destinations, is_rank)
            with destinations.untying(adapted.splits):
                return fill_with(adapted.found, destinations, parsed, deltas=adapted.deltas)

    # The command and the engines keep the parsed options, to read the tally from them afterwards.
    def _load(self, options: Options) -> dict[str, torch.Tensor]:
        return run.load(self._jobs(options, warn=True), options)

    def _stream(
        self, options: Options, warn: bool = False
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        return run.stream(self._jobs(options, warn), options)

    def _jobs(self, options: Options, warn: bool = False) -> list[Job]:
        """`warn`: the tensors go to a user, who must see to it that the model is untied."""
        self._check_open()
        catalog, deltas, untied = self._catalog, None, set[str]()
        if mix := open_mix(options.lora):
            catalog, deltas, untied = adapt_catalog(catalog, self._location, mix)
        infos, names = rename(select(catalog, options), options)
        if warn and untied and any(info.name in untied for info in infos):
            warn_of_untying(catalog.name, sorted(untied))
        return new_tensor_jobs(infos, names, options, deltas)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the checkpoint {self._catalog.name} is closed")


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
        return checkpoint._load(parsed)
