"""The untouched values of the tensors that adapters change: on the device, the host or the disk."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from ..bits import as_bytes, same_bits
from ..box import Box
from ..catalog import File, Memory, TensorInfo, in_memory, read_order
from ..devices import HOST, free_memory, host
from ..dtypes import CASTABLE
from ..encoding import Recoded
from ..errors import CheckpointError, MismatchError, changed, format_names
from ..execute import Executor
from ..execute.pinned import pinned_copies
from ..plan.moves import Move, make_move
from ..plan.options import Options
from ..sources.local import LocalFile

Keep = Literal["auto", "device", "host", "disk"]

# "auto" takes at most this share of what is free, and leaves the rest for activations and caches.
SHARE_OF_FREE = 0.5
_SAMPLED_ROWS = 4


def check_keep(keep: object) -> None:
    if keep not in get_args(Keep):
        raise ValueError(f"keep must be one of {', '.join(get_args(Keep))}, not {keep!r}")


@dataclass(frozen=True)
class Origin:
    """Where a tensor's pristine values can be read."""

    info: TensorInfo
    part: Box | None = None
    # Of values left on disk: the model's dtype, and their digest in it.
    seal: tuple[torch.dtype, bytes] | None = None

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.info._file, Memory)

    @property
    def on_gpu(self) -> torch.Tensor | None:
        file = self.info._file
        return file.tensor if isinstance(file, Memory) and file.tensor.is_cuda else None

    def move(self, name: str, dtype: torch.dtype) -> Move:
        return make_move(name, self.info, part=self.part, dtype=dtype)


class Pristine:
    def __init__(self, keep: Keep, options: Options) -> None:
        self.origins: dict[str, Origin] = {}
        self._keep, self._options = keep, options

    def keep(
        self, tensors: Mapping[str, torch.Tensor], on_disk: Mapping[str, Origin], strict: bool
    ) -> None:
        """Keeps these tensors as they are now: all of them, or none.

        `strict`: under keep="disk", one that differs from the disk is an error. Else it is copied.
        """
        by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            by_device[tensor.device][name] = tensor
        kept: dict[str, Origin] = {}
        for device, own in by_device.items():
            place = self._place(device, sum(tensor.nbytes for tensor in own.values()))
            if place is None:
                must = strict and self._keep == "disk"
                # A dict that is the base may share the model's memory, so its tensors are copied.
                live = {n for n, origin in on_disk.items() if origin.is_in_memory}
                in_files = {name: origin for name, origin in on_disk.items() if name not in live}
                equal = equal_on_disk(own, in_files, must, self._options)
                kept |= equal
                own = {name: tensor for name, tensor in own.items() if name not in equal}
                if must and (differ := [name for name in own if name not in live]):
                    raise _differs_from_disk(differ)
            copies = self._copy(own, device, place or HOST)
            kept |= {name: Origin(in_memory(name, copy)) for name, copy in copies.items()}
        self.origins |= kept

    def _copy(
        self, tensors: Mapping[str, torch.Tensor], device: torch.device, place: torch.device
    ) -> dict[str, torch.Tensor]:
        if device.type == "cuda" and place == HOST:
            host.check_memory(sum(tensor.nbytes for tensor in tensors.values()))
            return dict(zip(tensors, pinned_copies(tensors.values()), strict=True))
        moves = [make_move(name, in_memory(name, t), device=place) for name, t in tensors.items()]
        return Executor().load(moves, self._options)

    def reopen(self, names: Collection[str], error: CheckpointError) -> None:
        """A chmod, a new link or a copy makes a file count as changed; its values may be intact."""
        fresh = _reopened({name: self.origins[name] for name in names})
        seals = {name: origin.seal for name, origin in fresh.items() if origin.seal}
        moves = [fresh[name].move(name, dtype) for name, (dtype, _) in seals.items()]
        with (
            suppress(CheckpointError),
            closing(Executor().stream(in_read_order(moves), self._options)) as stored,
        ):
            if all(seal_of(values) == seals[name] for name, values in stored):
                self.origins |= fresh
                return
        raise CheckpointError(
            f"{str(error).partition('. ')[0].rstrip('.')}. The swapper keeps the model's base "
            "there. Put the original file back (for a local file, a copy will do) and swap again, "
            "or load the model again and make a new LoraSwapper."
        ) from error

    def drop_all_but(self, names: Collection[str]) -> None:
        self.origins = {name: origin for name, origin in self.origins.items() if name in names}

    def _place(self, device: torch.device, size: int) -> torch.device | None:
        """None stands for the disk."""
        if self._keep != "auto":
            return {"device": device, "host": HOST, "disk": None}[self._keep]
        for place in (device, HOST):
            free = free_memory(place)
            if place == HOST if free is None else size <= free * SHARE_OF_FREE:
                return place
        return None


def check_untouched(given: Iterable[TensorInfo]) -> None:
    """A load would only warn of a touched file, whose values may no longer be those checked."""
    infos = list(given)
    recoded = [info._layout.source for info in infos if isinstance(info._layout, Recoded)]
    infos += [component.info for source in recoded for component in source.components.values()]
    chunks = [c for info in infos if isinstance(info._layout, tuple) for c in info._layout]
    for file in {info._file for info in infos} | {chunk.file for chunk in chunks}:
        if isinstance(file, LocalFile) and file.is_touched():
            raise changed(file.name)


def _reopened(origins: Mapping[str, Origin]) -> dict[str, Origin]:
    """The same places in local files as they are now. Verify what is read from them."""
    files: dict[str, File] = {}

    def now(file: File) -> File:
        if isinstance(file, LocalFile) and file.name not in files:
            with suppress(CheckpointError):
                # In a file of another size, the places mean nothing.
                if (fresh := LocalFile.at(file.name)).size == file.size:
                    files[file.name] = fresh
        return files.get(file.name, file)

    def moved(info: TensorInfo) -> TensorInfo:
        if isinstance(info._file, Memory):
            return info
        if isinstance(layout := info._layout, tuple):
            layout = tuple(replace(chunk, file=now(chunk.file)) for chunk in layout)
        return replace(info, _file=now(info._file), _layout=layout)

    return {name: replace(origin, info=moved(origin.info)) for name, origin in origins.items()}


def seal_of(values: torch.Tensor) -> tuple[torch.dtype, bytes]:
    return values.dtype, hashlib.sha256(as_bytes(values)).digest()


def differing(
    tensors: Mapping[str, torch.Tensor], on_disk: Mapping[str, Origin], options: Options
) -> list[str]:
    """The tensors whose first few rows are not the checkpoint's."""
    moves, rows = [], {}
    for name, origin in on_disk.items():
        if not _could_be(origin, tensor := tensors[name]) or not tensor.dim():
            continue
        counts = [*[1] * tensor.dim(), _SAMPLED_ROWS, tensor.shape[-1]][-tensor.dim() :]
        part = (origin.part or Box.whole(tensor.shape)).narrow(map(slice, counts))
        rows[name] = tensor[tuple(map(slice, counts))]
        moves.append(Origin(origin.info, part).move(name, tensor.dtype))
    stored = {}
    with suppress(CheckpointError):  # the copies do not depend on the file
        stored = Executor().load(in_read_order(moves), options) if moves else {}
    return [name for name, values in stored.items() if not same_bits(values, rows[name])]


def equal_on_disk(
    tensors: Mapping[str, torch.Tensor],
    on_disk: Mapping[str, Origin],
    must_read: bool,
    options: Options,
) -> dict[str, Origin]:
    on_disk = _reopened(on_disk)
    moves = [
        on_disk[name].move(name, tensor.dtype)
        for name, tensor in tensors.items()
        if name in on_disk and _could_be(on_disk[name], tensor)
    ]
    equal = {}
    with (
        suppress(*(() if must_read else (CheckpointError,))),
        closing(Executor().stream(in_read_order(moves), options)) as stored,
    ):
        for name, values in stored:
            if same_bits(values, tensors[name]):
                equal[name] = replace(on_disk[name], seal=seal_of(values))
    return equal


def _could_be(origin: Origin, tensor: torch.Tensor) -> bool:
    info, part = origin.info, origin.part
    castable = info.dtype is tensor.dtype or CASTABLE.keys() >= {info.dtype, tensor.dtype}
    return castable and tensor.shape == (info.shape if part is None else part.shape)


def in_read_order(moves: list[Move]) -> list[Move]:
    return sorted(moves, key=lambda move: read_order(move.info))


def _differs_from_disk(names: Collection[str]) -> MismatchError:
    return MismatchError(
        f"The model's {format_names(names, 4)} is not what the base checkpoint holds, so "
        'keep="disk" could not restore it. Pass the checkpoint that the model was loaded from as '
        'base=, or use keep="host".'
    )
