"""A move takes a box of a stored tensor, through a cast or a delta, into a destination."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ..box import Box, Shape
from ..catalog import Catalog, TensorInfo, Unloadable, in_memory
from ..delta import Delta
from ..devices import HOST
from ..dtypes import CASTABLE, dtype_name, is_scale
from ..encoding import Recoded
from ..errors import AdapterError, CheckpointError, MismatchError, format_names, quote
from .options import Options
from .selection import part_for

_CODES = (torch.int8, torch.uint8, torch.float8_e4m3fn)
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz}


# Never changed, but a frozen one takes four times as long to make, and a mixture needs 100,000.
@dataclass(slots=True, eq=False)
class Move:
    name: str  # of the result
    info: TensorInfo
    part: Box | None
    delta: Delta | None  # of the whole tensor, not of the part
    shape: Shape
    dtype: torch.dtype
    nbytes: int  # of the result
    device: torch.device
    into: torch.Tensor | None  # a view to fill; None asks for a new tensor

    @property
    def needs_norm(self) -> bool:
        """Whether it is under a DoRA, whose norm takes the whole weight."""
        return self.delta is not None and self.delta.magnitude is not None

    @property
    def is_computed(self) -> bool:
        """Whether it is fused, decoded or encoded, and so rounded to its dtype from a wider one."""
        return self.delta is not None or isinstance(self.info._layout, Recoded)

    @property
    def stored_bytes(self) -> int:
        if isinstance(layout := self.info._layout, Recoded):
            codes = layout.source.components["codes"].info.nbytes * (layout.role == "codes")
            return codes * math.prod(self.shape) // math.prod(self.info.shape)
        return self.nbytes // self.dtype.itemsize * stored_dtype(self.info).itemsize


@dataclass(frozen=True)
class Moves:
    """A table of moves, by column: a load of 30,000 tensors makes no object for each."""

    names: list[str]
    infos: list[TensorInfo]
    shapes: list[Shape]
    dtypes: list[torch.dtype]
    sizes: list[int]
    devices: list[torch.device]
    # By the move's number, for those that have one.
    parts: dict[int, Box] = field(default_factory=dict)
    deltas: dict[int, Delta] = field(default_factory=dict)
    views: dict[int, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, moves: "Iterable[Move]") -> "Moves":
        if isinstance(moves, Moves):
            return moves
        rows = list(moves)
        return cls(
            [move.name for move in rows],
            [move.info for move in rows],
            [move.shape for move in rows],
            [move.dtype for move in rows],
            [move.nbytes for move in rows],
            [move.device for move in rows],
            {n: move.part for n, move in enumerate(rows) if move.part is not None},
            {n: move.delta for n, move in enumerate(rows) if move.delta is not None},
            {n: move.into for n, move in enumerate(rows) if move.into is not None},
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, n: int) -> Move:
        return Move(
            self.names[n],
            self.infos[n],
            self.parts.get(n),
            self.deltas.get(n),
            self.shapes[n],
            self.dtypes[n],
            self.sizes[n],
            self.devices[n],
            self.views.get(n),
        )

    def __iter__(self) -> Iterator[Move]:
        return map(self.__getitem__, range(len(self)))


def stored_dtype(info: TensorInfo) -> torch.dtype:
    if isinstance(info._layout, Unloadable):
        raise CheckpointError(info._layout.reason)
    if info.dtype is None:
        raise CheckpointError(
            f"{quote(info.name)} in {info.file} is a 6-bit float, which torch has no dtype for. "
            "Leave it out with names= or prefix=."
        )
    return info.dtype


def make_move(
    name: str,
    info: TensorInfo,
    *,
    part: Box | None = None,
    delta: Delta | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device = HOST,
    into: torch.Tensor | None = None,
) -> Move:
    """`into` decides the dtype and the device, where it is given. No dtype means as stored."""
    if into is not None:
        dtype, device = into.dtype, into.device
    dtype = dtype or stored_dtype(info)
    if delta is not None and delta.base is not None:
        info = in_memory(info.name, delta.base)
    shape = info.shape if part is None else part.shape
    if into is not None and into.shape != shape:
        raise MismatchError(
            f"{quote(info.name)} in {info.file} has shape {list(shape)}, but its destination has "
            f"{list(into.shape)}."
        )
    stored = stored_dtype(info)
    if dtype is not stored and torch.float4_e2m1fn_x2 in (dtype, stored):
        raise MismatchError(
            f"{quote(info.name)} in {info.file} cannot be cast from {dtype_name(stored)} to "
            f"{dtype_name(dtype)}: torch does not convert 4-bit floats."
        )
    if delta is not None and delta.terms and not CASTABLE.keys() >= {stored, dtype}:
        raise AdapterError(
            f"An adapter cannot be fused into {quote(info.name)}, which is quantised "
            f"({dtype_name(dtype if stored in CASTABLE else stored)}). Use the unquantised model."
        )
    nbytes = math.prod(shape) * dtype.itemsize
    return Move(name, info, part, delta, shape, dtype, nbytes, device, into)


def to_new_tensors(
    infos: Sequence[TensorInfo],
    names: list[str],
    options: Options,
    deltas: Mapping[str, Delta] | None = None,
) -> Moves:
    """`deltas` goes by checkpoint name."""
    device = options.device or HOST
    if deltas or options.slices is not None or callable(options.dtype):
        return Moves.of(
            make_move(
                name,
                info,
                part=part_for(info, options),
                delta=deltas.get(info.name) if deltas else None,
                dtype=options.dtype_for(info, stored_dtype(info)),
                device=device,
            )
            for name, info in zip(names, infos, strict=True)
        )

    dtypes = [info.dtype or stored_dtype(info) for info in infos]
    sizes = [info.nbytes for info in infos]
    if options.dtype is not None:
        stored, dtypes = dtypes, list(map(options.dtype_for, infos, dtypes))
        columns = zip(sizes, stored, dtypes, strict=True)
        sizes = [size // old.itemsize * new.itemsize for size, old, new in columns]
    shapes = [info.shape for info in infos]
    return Moves(names, list(infos), shapes, dtypes, sizes, [device] * len(infos))


def sparing_keras_scales(options: Options, catalog: Catalog) -> Options:
    """Keras numbers a layer's variables, so a scale is known only by the codes that come first."""
    if not isinstance(options.dtype, torch.dtype):
        return options
    if not any(found.file.name.endswith((".h5", ".keras")) for found in catalog.files):
        return options

    def dtype_of(info: TensorInfo) -> torch.dtype | None:
        first = catalog.tensors.get(info.name.rpartition("/")[0] + "/0")
        if info.dtype is None or (first and first.dtype in _CODES and len(first.shape) > 1):
            return None
        return options.dtype_for(info, info.dtype)

    return replace(options, dtype=dtype_of)


def warn_of_lost_scales(moves: Moves, options: Options, catalog: Catalog) -> None:
    if not (callable(options.dtype) or options.dtype in _FLOAT8):
        return
    casts = [
        (info, dtype)
        for info, dtype in zip(moves.infos, moves.dtypes, strict=True)
        if len(info.shape) > 1 and dtype is not info.dtype
    ]
    if cut := {info.name: to for info, to in casts if info.dtype in CASTABLE and to in _FLOAT8}:
        warnings.warn(
            f"A cast to {dtype_name(next(iter(cut.values())))} does not quantise: "
            f"{format_names(cut, 3)} in {catalog.name} get no scales, so small values are lost, "
            'and most engines cannot run the result. Pass quantize="fp8" instead.',
            stacklevel=4,
        )
    widened = [i.name for i, to in casts if i.dtype in (*_FLOAT8, *_CODES) and to in CASTABLE]
    if codes := [name for name in widened if _has_scale(name, catalog)]:
        warnings.warn(
            f"{format_names(codes, 3)} in {catalog.name} hold quantised codes, and a cast does not "
            "apply their scales, so the results are not the weights. Return None for them from "
            "the dtype function, or pass dequantize=True.",
            stacklevel=4,
        )


def _has_scale(name: str, catalog: Catalog) -> bool:
    beside = catalog.index.starting_with(name.removesuffix("weight"))
    return any(is_scale(other) or other.endswith(".scale") for other in beside)
