"""Watches a model load, and so learns where each checkpoint tensor goes without knowing the model.

Every architecture has its own rules for names, packing and shards, but all end in `copy_` from a
view of the checkpoint's tensor to a view of a parameter. A binding is a copy that was seen to
happen. Any other use of either tensor makes values that a swap would miss, and is recorded too.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...box import Shape
from .pieces import CopiedBox, Strided, piece_of

_aten = torch.ops.aten
_FILLS = (_aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default)
_BLIND = (_aten.equal.default, _aten.empty_like.default, _aten.zeros_like.default)


@dataclass(eq=False)
class Parameter:
    """A parameter or buffer as the model made it. This keeps none of its memory alive."""

    name: str
    module: nn.Module
    leaf: str
    storage: StorageWeakRef
    span: Strided
    dtype: torch.dtype
    writes: list[Strided] = field(default_factory=list)
    spoiled_by: str | None = None  # an operation that changed it, or made something from it

    def is_in_place(self) -> bool:
        now = getattr(self.module, self.leaf, None)
        return _storage(now) == self.storage.cdata and Strided.of(now, 0) == self.span  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Source:
    name: str
    storage: StorageWeakRef  # while it is held, no other storage gets the same key
    offset: int
    shape: Shape
    dtype: torch.dtype


class Trace(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parameters: dict[str, Parameter] = {}
        self.pieces: dict[str, list[CopiedBox]] = defaultdict(list)
        self.transformed: dict[str, str] = {}  # checkpoint names, and the operation on each
        self._sources: dict[int, _Source] = {}
        self._by_storage: dict[int | None, list[Parameter]] = defaultdict(list)
        for name, module, leaf, tensor in _own_tensors(model):
            storage, span = StorageWeakRef(tensor.untyped_storage()), Strided.of(tensor, 0)
            found = Parameter(name, module, leaf, storage, span, tensor.dtype)
            self.parameters[name] = found
            self._by_storage[storage.cdata].append(found)

    def expect(self, name: str, tensor: torch.Tensor) -> None:
        """Announces a checkpoint tensor. It is row-major, and has a storage of its own."""
        storage, offset = StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset())
        source = _Source(name, storage, offset, tuple(tensor.shape), tensor.dtype)
        self._sources[storage.cdata] = source

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view:  # `to` and `reshape` count as views, but may copy
            view = result[0] if isinstance(result, list | tuple) and result else result
            if _storage(view) != _storage(args[0]):
                self._used(args[0], func)
        elif func is _aten.copy_.default:
            self._copied(args[0], args[1])
        elif func in _FILLS:
            self._written(args[0], is_piece=False)
        elif func not in _BLIND and not _is_download(func, args, result):
            for value in tree_leaves((args, kwargs)):
                self._used(value, func)
        return result

    def _copied(self, target: torch.Tensor, values: torch.Tensor) -> None:
        key = _storage(values)
        if (
            key is not None
            and key == _storage(target)
            and Strided.of(target, 0) == Strided.of(values, 0)
        ):
            return
        source, piece = self._sources.get(key or 0), None
        owner = self._owner(target)
        if owner and source and (values.dtype, target.dtype) == (source.dtype, owner.dtype):
            spans = Strided.of(values, source.offset), Strided.of(target, owner.span.offset)
            piece = piece_of(source.shape, spans[0], owner.name, spans[1])
        if source and piece:
            self.pieces[source.name].append(piece)
        elif target.numel():
            self._used(values, "a reshaping copy")
        self._written(target, is_piece=piece is not None)

    def _written(self, target: torch.Tensor, is_piece: bool) -> None:
        if owner := self._owner(target):
            span = Strided.of(target, owner.span.offset)
            if not is_piece and any(map(span.may_overlap, owner.writes)):
                owner.spoiled_by = "a second write"
            owner.writes.append(span)

    def _used(self, value: object, operation: object) -> None:
        if (key := _storage(value)) is None:
            return
        if source := self._sources.get(key):
            self.transformed.setdefault(source.name, str(operation))
        for parameter in self._by_storage.get(key, ()):
            parameter.spoiled_by = parameter.spoiled_by or str(operation)

    def _owner(self, view: torch.Tensor) -> Parameter | None:
        candidates = self._by_storage.get(_storage(view), ()) if view.numel() else ()
        start = view.storage_offset()
        return next((p for p in candidates if p.span.offset <= start < p.span.end), None)


def _own_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each tensor once, under the first of its names."""
    seen = set()
    for path, module in model.named_modules():
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and _storage(tensor) and id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{path}.{leaf}".lstrip("."), module, leaf, tensor


def _storage(value: object) -> int | None:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    return int(value.untyped_storage()._cdata) if torch._C._has_storage(value) else None


def _is_download(func: Any, args: Any, result: Any) -> bool:
    """vLLM compares a head with the embedding on the host, and keeps neither copy."""
    return func is _aten._to_copy.default and result.is_cpu and not args[0].is_cpu
