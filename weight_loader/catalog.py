"""What a checkpoint holds and where: the words that formats, the planner and the pipeline share."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from .box import Box, Shape
from .errors import CheckpointError, MismatchError, quote, suggest

if TYPE_CHECKING:
    from .encoding import Recoded


class File(Protocol):
    """Bytes that can be read by range, from any thread. Every failure is a CheckpointError."""

    @property
    def name(self) -> str:
        """Its path or URL, fit for a message: no credential and no query."""

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, from the file as it was when it was opened."""

    def prepare(self) -> "File":
        """The file to read tensors from, checked to be unchanged, and fetched if need be."""


@dataclass(frozen=True, eq=False)
class Memory:
    """A tensor that stands in for a file, so that it can pass through the same pipeline."""

    tensor: torch.Tensor
    name: str = "memory"


@dataclass(frozen=True)
class Chunk:
    """A strided view of a file, which fills one box of a tensor."""

    file: File
    offset: int  # bytes, to its first element
    strides: tuple[int, ...]  # elements, none negative
    box: Box  # with no steps


@dataclass(frozen=True)
class Unloadable:
    """The layout of a tensor that is listed, so that it is not lost, but cannot be loaded."""

    reason: str  # a whole message

    def __call__(self) -> torch.Tensor:
        raise CheckpointError(self.reason)


@dataclass(frozen=True)
class Decoder:
    """The layout of a tensor that is compressed, byte-swapped or computed from others."""

    decode: Callable[[], torch.Tensor]
    stored_bytes: int  # what it reads from files
    shared: object = None  # decoders that have the same one read those bytes once between them

    def __call__(self) -> torch.Tensor:
        return self.decode()


# None: row-major, from the tensor's offset on. Chunks: views that tile the tensor; the format has
# checked that they lie within their files. A function, which is a Decoder if it reads: returns
# the whole tensor. Recoded: it is made from other tensors as they are read.
Layout: TypeAlias = "tuple[Chunk, ...] | Callable[[], torch.Tensor] | Recoded | None"


@dataclass(frozen=True, slots=True, repr=False)
class TensorInfo:
    """One tensor of a checkpoint, as it is stored.

    `dtype` and `shape` are those of the loaded tensor. `dtype` is None for what is listed but
    cannot be loaded, such as a 6-bit float or a sparse tensor.
    """

    name: str
    dtype: torch.dtype | None
    shape: Shape
    nbytes: int
    _file: File | Memory = field(compare=False)
    _offset: int = field(compare=False)
    _layout: Layout = field(default=None, compare=False)

    @property
    def file(self) -> str:
        """The path or URL of the file that holds it."""
        return self._file.name

    def __repr__(self) -> str:
        return (
            f"TensorInfo(name={self.name!r}, dtype={self.dtype}, shape={self.shape}, "
            f"nbytes={self.nbytes}, file={self.file!r})"
        )


def read_order(info: TensorInfo) -> tuple[str, int]:
    """A key that sorts tensors as they lie in their files."""
    return info.file, info._offset


def in_memory(name: str, tensor: torch.Tensor) -> TensorInfo:
    """Describes a tensor, on any device, as a source for the pipeline. It is not copied."""
    tensor = tensor.detach()
    shape, file = tuple(tensor.shape), Memory(tensor)
    return TensorInfo(name, tensor.dtype, shape, tensor.nbytes, file, 0, lambda: tensor)


# Builds a module's extra state, given a function that loads a tensor by its name.
ExtraState = Callable[[Callable[[str], torch.Tensor]], object]


@dataclass(frozen=True)
class FileCatalog:
    """What a format found in one file. Tensors are in read order, and their names are distinct."""

    file: File
    tensors: Sequence[TensorInfo]
    metadata: dict[str, str] = field(default_factory=dict)
    # Reads all the data and checks it against the file's own checksums, if it has any.
    verify: Callable[[], None] | None = None
    # Tensors that were saved beside the model's, such as an optimizer's. No model has to take them.
    beside: frozenset[str] = frozenset()
    # The rest of a state dict: each module's version, and the extra state that is no tensor.
    versions: Mapping[str, int] = field(default_factory=dict)
    extra_states: Mapping[str, ExtraState] = field(default_factory=dict)


class NameIndex:
    """Finds names by how they start, in time that does not grow with their number."""

    def __init__(self, names: Iterable[str]) -> None:
        self.position = {name: at for at, name in enumerate(names)}

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.position)

    def starting_with(self, text: str) -> list[str]:
        names = self._sorted
        first = end = bisect_left(names, text)
        while end < len(names) and names[end].startswith(text):
            end += 1
        return names[first:end]

    def has_any(self, text: str) -> bool:
        at = bisect_left(self._sorted, text)
        return at < len(self._sorted) and self._sorted[at].startswith(text)

    def under(self, prefix: str) -> list[str]:
        """The names whose leading components, split at "." or "/", are `prefix`."""
        if not prefix:
            return list(self.position)
        exact = [prefix] if prefix in self.position else []
        return exact + self.starting_with(prefix + ".") + self.starting_with(prefix + "/")


@dataclass(frozen=True)
class Catalog:
    """A whole checkpoint: each name once, in read order."""

    name: str  # the source, fit for a message
    tensors: dict[str, TensorInfo]
    files: tuple[FileCatalog, ...]
    layers: tuple["Catalog", ...] = ()  # if there are overlays: the base, and each of them
    # Held by the shards, but left out by their index. They may be stale.
    unlisted: dict[str, TensorInfo] = field(default_factory=dict)

    @property
    def with_unlisted(self) -> "Catalog":
        """For a model, which takes only the tensors that it needs."""
        return replace(self, tensors=self.tensors | self.unlisted) if self.unlisted else self

    @cached_property
    def index(self) -> NameIndex:
        return NameIndex(self.tensors)

    @cached_property
    def metadata(self) -> dict[str, str]:
        return {key: value for file in self.files for key, value in file.metadata.items()}

    def check_has(self, name: str, option: str) -> None:
        """Refuses a name that the caller gave in `option`, if there is no such tensor."""
        if name in self.unlisted and name not in self.tensors:
            raise MismatchError(
                f"{option} asks for {quote(name)}, which the index of {self.name} leaves out, so "
                f"it may be stale. Add it to the index, or open {self.unlisted[name].file}."
            )
        if name not in self.tensors:
            raise MismatchError(
                f"{option} asks for {quote(str(name))}, which {self.name} lacks. "
                + suggest(str(name), self.tensors)
            )
