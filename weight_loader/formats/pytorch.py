"""What torch.save writes: a pickle that describes views of storages, and the storages' bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..catalog import File, FileCatalog, TensorInfo
from ..errors import CheckpointError, quote
from ..sources import Folder, read_bytes
from . import module_state, pickles
from .archive import ZIP_MAGIC, Member, read_members, verify_members
from .checks import (
    MOST_HEADER_BYTES,
    are_sizes,
    check_shape,
    corrupt,
    cut_short,
    over_limit,
    read_start,
)
from .interleaved import share_reads
from .pickles import Global, Object
from .ranges import read_scattered
from .regions import Region, View, locate, unloadable
from .state_dict import find_tensors, is_storage, is_tensor, whole_dtensor, wrapper_class

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_PICKLES = 5  # the magic, a version, the system, the value, the storages' keys
_FIRST_READ_BYTES = 256 << 10
_COUNT_BYTES = 8

_STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "UntypedStorage": torch.uint8,
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt8Storage": torch.quint8,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt2x4Storage": torch.quint2x4,
}
_QUANTISED = {dtype for name, dtype in _STORAGE_TYPES.items() if name.startswith("Q")}
_DTYPES = {f"torch.{k}": v for k, v in vars(torch).items() if type(v) is torch.dtype}

# For each function that makes a view of a storage, where its conj and neg flags are.
_VIEW_MAKERS = {
    "torch._utils._rebuild_tensor": 4,
    "torch._utils._rebuild_tensor_v2": 6,
    "torch._utils._rebuild_tensor_v3": 7,
}
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_FROM_DEVICE = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
_UNLOADABLE = {
    "torch._utils._rebuild_sparse_tensor": "is sparse: save it again after to_dense()",
    "torch._utils._rebuild_qtensor": "has a torch.q* dtype: save it again after dequantize()",
    "torch._utils._rebuild_meta_tensor_no_storage": "was saved from the meta device, with no data",
}
_ONE_RANKS_PART = (
    "is one rank's part of a DTensor or ShardedTensor, as FSDP saves it: save the model again with "
    "torch.distributed.checkpoint, or after full_tensor()"
)
_WRAPPER = "is a {}, whose values only its own code can give: save it again as a plain tensor"


@dataclass(frozen=True)
class _Saved:
    file: File
    value: Any
    storages: dict[str, Region]
    big_endian: bool = False
    verify: Callable[[], None] | None = None


def is_legacy(start: bytes) -> bool:
    return any(
        form in start for form in (_LEGACY_MAGIC.to_bytes(10, "little"), b"%d" % _LEGACY_MAGIC)
    )


def read(folder: Folder, name: str) -> FileCatalog:
    file = folder.file(name)
    start = read_start(file)
    if not start.startswith(ZIP_MAGIC) and not is_legacy(start):
        raise CheckpointError(
            f"{file.name} is corrupt, or was not written by torch.save: it starts as neither of "
            "its formats does. If it is in another format, give it that format's suffix."
        )
    with unpickling(file):
        is_zip = start.startswith(ZIP_MAGIC)
        saved = _read_zip(file, read_members(Region.whole(file))) if is_zip else _read_legacy(file)
    found = find_tensors(file, saved.value)
    is_empty = type(saved.value) is Object and not (saved.value.entries or saved.value.state)
    if not found.tensors and not (is_empty and not saved.value.arguments):
        raise CheckpointError(
            f"{file.name} holds no tensors, only other Python values, which are never built. Name "
            "the file that has the weights."
        )
    tensors = sorted(_describe(saved, found.tensors), key=lambda info: info._offset)
    rest = module_state.read(file, saved.value, found)
    return FileCatalog(file, tensors, {}, saved.verify, found.beside, *rest)


@contextmanager
def unpickling(file: File) -> Iterator[None]:
    try:
        yield
    except pickles.PickleOverLimit as limit:
        raise over_limit(file, "its pickle", str(limit)) from None
    except pickles.PickleError as error:
        raise corrupt(file, f"its pickle is not valid: {error}") from None


def read_tensor(file: File, name: str, members: dict[str, Member]) -> tuple[Region, View] | str:
    """The storage and view in an archive of one tensor, or why it cannot be loaded."""
    with unpickling(file):
        saved = _read_zip(file, members)
    if not is_tensor(saved.value):
        raise corrupt(file, f"what it holds for {quote(name)} is no tensor")
    return _stored(saved, name, saved.value)


def _read_zip(file: File, members: dict[str, Member]) -> _Saved:
    roots = [name.removesuffix("data.pkl") for name in members if f"/{name}".endswith("/data.pkl")]
    if len(roots) != 1:
        raise CheckpointError(
            f"{file.name} is a zip archive with {len(roots)} members named data.pkl, and a PyTorch "
            "checkpoint has one. If the checkpoint is inside it, unpack it."
        )
    [root] = roots
    order = members[root + "byteorder"].read() if root + "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise corrupt(file, "its byte order is neither little nor big")
    folder = root + "data/"
    storages = {
        name[len(folder) :]: m.data for name, m in members.items() if name.startswith(folder)
    }
    value = pickles.parse(members[root + "data.pkl"].read()).value
    return _Saved(file, value, storages, order == b"big", partial(verify_members, members.values()))


def _read_legacy(file: File) -> _Saved:
    magic, _, _, body, keys = _legacy_pickles(file)
    if magic.value != _LEGACY_MAGIC or type(keys.value) is not list:
        raise corrupt(file, "its pickles are not those that torch.save writes")
    declared = {
        key: (dtype, count)
        for key, dtype, count in (_storage(file, r) for r in body.references if is_storage(r))
    }
    storages, counts, offset = {}, {}, keys.end
    for key in keys.value:
        if type(key) is not str or key not in declared or key in storages:
            raise corrupt(file, "its list of storages does not match its tensors")
        dtype, counts[offset] = declared[key]
        start, size = offset + _COUNT_BYTES, counts[offset] * dtype.itemsize
        storages[key], offset = Region(file, file, start, size, start), start + size
    if offset > file.size:
        raise cut_short(file, offset)
    stored = read_scattered(file, [(at, _COUNT_BYTES) for at in counts])
    if [int.from_bytes(count, "little") for count in stored] != list(counts.values()):
        raise corrupt(file, "a storage is not of the size that its tensors claim")
    # This format is little-endian whichever machine wrote it.
    return _Saved(file, body.value, storages)


def _legacy_pickles(file: File) -> list[pickles.Pickle]:
    """Nothing says how long they are, so ever more is read until they end."""
    size, found = _FIRST_READ_BYTES, list[pickles.Pickle]()
    while True:
        size = min(size, file.size, MOST_HEADER_BYTES)
        data = bytes(read_bytes(file, 0, size))
        try:
            while len(found) < _LEGACY_PICKLES:
                found.append(pickles.parse(data, found[-1].end if found else 0))
            return found
        except pickles.PickleCutShort:
            if size == file.size:
                raise
            if size == MOST_HEADER_BYTES:
                raise pickles.PickleOverLimit("100 MB") from None
            size *= 8


def _storage(file: File, reference: Any) -> tuple[str, torch.dtype, int]:
    """The key, dtype and element count of a storage."""
    if is_storage(reference) and len(reference.key) in (5, 6):
        _, kind, key, _, count = reference.key[:5]
        if type(kind) is Global and type(key) is str and are_sizes((count,)):
            if dtype := _STORAGE_TYPES.get(kind.name[-64:].rpartition(".")[2]):
                return key, dtype, count
            raise CheckpointError(
                f"{file.name} has a storage of the unknown type {quote(kind.name)}. It is corrupt, "
                "or needs a newer weight-loader."
            )
    raise corrupt(file, "its pickle describes a storage wrongly")


def _region(saved: _Saved, name: str, reference: Any) -> tuple[Region, torch.dtype]:
    key, dtype, count = _storage(saved.file, reference)
    region = saved.storages.get(key)
    if region is None or region.size != count * dtype.itemsize:
        raise corrupt(saved.file, f"the storage of {quote(name)} is missing, or of the wrong size")
    # Before torch 0.4, a storage could be a window on another.
    if len(reference.key) == 6 and (window := reference.key[5]) is not None:
        if type(window) is not tuple or len(window) != 3 or not are_sizes(window[1:]):
            raise corrupt(saved.file, f"the storage of {quote(name)} is described wrongly")
        region = region.part(window[1] * dtype.itemsize, window[2] * dtype.itemsize, name)
    return region, dtype


def _describe(saved: _Saved, nodes: dict[str, Any]) -> Iterable[TensorInfo]:
    tensors, located = {}, []
    for name, node in nodes.items():
        if isinstance(found := _stored(saved, name, node), str):
            tensors[name] = unloadable(saved.file, name, found)
        else:
            tensors[name] = locate(name, *found)
            located.append((tensors[name], *found))
    return (tensors | share_reads(located)).values()


def _stored(saved: _Saved, name: str, node: Any) -> tuple[Region, View] | str:
    if is_storage(node):
        region, dtype = _region(saved, name, node)
        view = View(dtype, (region.size // dtype.itemsize,))
    else:
        node, wanted = _unwrapped(node)
        if kind := wrapper_class(node):
            return _ONE_RANKS_PART if ".distributed." in kind else _WRAPPER.format(quote(kind))
        if node.made_by not in _VIEW_MAKERS or node.state is not None:
            unknown = f"is built by {quote(node.made_by)}, and no code from a checkpoint is run"
            return _UNLOADABLE.get(node.made_by, unknown)
        region, view = _view(saved, name, node)
        if wanted is not None and named_dtype(wanted) is not view.dtype:
            return "is not stored in its own dtype"
    if view.dtype in _QUANTISED:
        return _UNLOADABLE["torch._utils._rebuild_qtensor"]
    return region, replace(view, big_endian=True) if saved.big_endian else view


def _unwrapped(node: Object) -> tuple[Object, Any]:
    """The plain tensor in a Parameter or a subclass, and the dtype that it would be cast to."""
    wanted = None
    for _ in range(4):
        maker, arguments = node.made_by, node.arguments
        if wrapper_class(node):
            if (local := whole_dtensor(node)) is None:
                break
            node = local
        elif maker in _SUBCLASSES and len(arguments) == 4 and type(arguments[2]) is tuple:
            node = Object(arguments[0], arguments[2])
        elif (
            maker in (*_PARAMETERS, _FROM_DEVICE)
            and len(arguments) > 1
            and type(arguments[0]) is Object
        ):
            node, wanted = arguments[0], arguments[1] if maker == _FROM_DEVICE else wanted
        else:
            break
    return node, wanted


def _view(saved: _Saved, name: str, node: Object) -> tuple[Region, View]:
    arguments, flags_at = node.arguments, _VIEW_MAKERS[node.made_by]
    if len(arguments) - flags_at in (0, 1):
        reference, start, shape, strides = arguments[:4]
        region, stored = _region(saved, name, reference)
        dtype = named_dtype(arguments[6]) if node.made_by.endswith("v3") else stored
        flags = _flags(arguments[flags_at]) if arguments[flags_at:] else set()
        if (
            dtype is not None
            and flags is not None
            and ("neg" not in flags or dtype.is_complex or _can_negate(dtype))
            and all(map(are_sizes, (shape, strides, (start,))))
            and len(shape) == len(strides)
        ):
            conjugate = "conj" in flags and dtype.is_complex
            return region, View(dtype, shape, strides, start, False, conjugate, "neg" in flags)
        check_shape(saved.file, name, shape if type(shape) is tuple else (-1,))
    raise corrupt(saved.file, f"{quote(name)} has an unknown dtype or flag, or impossible strides")


def _can_negate(dtype: torch.dtype) -> bool:
    return dtype in _STORAGE_TYPES.values() and dtype is not torch.bool


def named_dtype(node: Any) -> torch.dtype | None:
    return _DTYPES.get(node.name) if type(node) is Global else None


def _flags(node: Any) -> set[str] | None:
    """None for a flag that we do not know, as it may change what the bytes mean."""
    if node is None:
        return set()
    if type(node) is not Object or len(node.entries) > 4:
        return None
    pairs = node.pairs()
    # torch never writes False, and would read it as True.
    known = all(key in ("conj", "neg") and value is True for key, value in pairs)
    return {key for key, _ in pairs} if known else None
