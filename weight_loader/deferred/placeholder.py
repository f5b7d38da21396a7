"""A tensor with a shape and no values, which knows what view of a stored tensor it is."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ..bits import row_major_strides
from ..box import Box, Shape
from ..plan.moves import Move
from ..target.strided import Strided, copied_box

_make: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
_STRIDED = torch.strided


class Geometry:
    """A view's place in its tensor. Experts share one, so each step from it is worked out once."""

    __slots__ = ("_parts", "_wrapped", "ndim", "size", "span")

    def __init__(self, span: Strided) -> None:
        self.span, self.size, self.ndim = span, torch.Size(span.shape), len(span.shape)
        self._wrapped: Geometry | None = None
        self._parts: list[Geometry] | None = None

    def unsqueezed(self) -> Geometry:
        if self._wrapped is None:
            offset, shape, strides = self.span
            self._wrapped = Geometry(
                Strided(offset, (1, *shape), (shape[0] * strides[0], *strides))
            )
        return self._wrapped

    def unbound(self) -> list[Geometry]:
        if (parts := self._parts) is None:
            offset, (length, *shape), (step, *strides) = self.span
            inner = tuple(shape), tuple(strides)
            parts = [Geometry(Strided(offset + at * step, *inner)) for at in range(length)]
            self._parts = parts if length == 1 else None  # a long list is not worth its memory
        return parts


@lru_cache(1024)
def _whole(shape: Shape) -> Geometry:
    return Geometry(Strided(0, shape, row_major_strides(shape)))


@lru_cache(1024)
def _narrowed(whole: Geometry, dim: int, start: int, length: int) -> Geometry | None:
    offset, shape, strides = whole.span
    if not (0 <= dim < len(shape) and 0 <= start < start + length <= shape[dim]):
        return None
    shape = (*shape[:dim], length, *shape[dim + 1 :])
    return Geometry(Strided(offset + start * strides[dim], shape, strides))


class Owner(Protocol):
    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a torch function that was given a placeholder on a thread that is not watched."""

    def expose(self, contents: Contents, operation: str) -> None:
        """Reads the values, for code that may do anything with them."""


class Contents:
    """What the views of one tensor share, as real ones share a storage. Only they hold it."""

    __slots__ = ("__weakref__", "move", "order", "owner", "values", "views")

    def __init__(self, move: Move, owner: Owner) -> None:
        self.move, self.owner = move, owner
        self.order: Shape | None = None  # of the move's axes, after `t().contiguous()` or the like
        self.values: torch.Tensor | None = None  # row-major, once they are read
        self.views: list[weakref.ref[Placeholder]] = []

    def whole(self) -> Placeholder:
        return self.view(_whole(self.move.shape))

    def fill(self, result: torch.Tensor) -> None:
        """Takes the result of its move."""
        self.values = result if self.order is None else result.permute(self.order).contiguous()

    def box_for(
        self, source: Geometry, shape: Shape, strides: Shape
    ) -> tuple[Box, Shape, Shape] | None:
        """As `copied_box`, in the axes of the move."""
        if self.order is None:
            return copied_box(self.move.shape, source.span, shape, strides)
        whole = tuple(self.move.shape[axis] for axis in self.order)
        if (found := copied_box(whole, source.span, shape, strides)) is None:
            return None
        back = [self.order.index(axis) for axis in range(len(whole))]
        box, shape, strides = found
        return (
            Box(box[at] for at in back),
            tuple(shape[at] for at in back),
            tuple(strides[at] for at in back),
        )

    def view(self, geometry: Geometry) -> Placeholder:
        offset, shape, strides = geometry.span
        move = self.move
        view: Placeholder = _make(
            Placeholder, shape, strides, offset, None, move.dtype, _STRIDED, move.device
        )
        view.contents, view.geometry = self, geometry
        self.views.append(weakref.ref(view))
        return view

    def become_real(self) -> None:
        for reference in self.views:
            if type(view := reference()) is Placeholder:
                view.become_real()


class Placeholder(torch.Tensor):
    """What a loader does to every tensor is answered here, without a trip through torch."""

    contents: Contents
    geometry: Geometry

    span = property(attrgetter("geometry.span"))
    shape = property(attrgetter("geometry.size"))
    ndim = property(attrgetter("geometry.ndim"))
    dtype = property(attrgetter("contents.move.dtype"))
    device = property(attrgetter("contents.move.device"))

    def dim(self) -> int:
        return self.geometry.ndim

    def narrow(self, dim: Any, start: Any, length: Any) -> torch.Tensor:
        are_ints = type(dim) is type(start) is type(length) is int
        if are_ints and (part := _narrowed(self.geometry, dim, start, length)):
            return self.contents.view(part)
        return super().narrow(dim, start, length)

    def unsqueeze(self, dim: Any) -> torch.Tensor:
        if type(dim) is int and dim == 0 and (geometry := self.geometry).ndim:
            return self.contents.view(geometry.unsqueezed())
        return super().unsqueeze(dim)

    def unbind(self, dim: Any = 0) -> tuple[torch.Tensor, ...]:
        if type(dim) is int and dim == 0 and (geometry := self.geometry).ndim:
            view, views = self.contents.view, []
            for part in geometry.unbound():
                views.append(view(part))
            return tuple(views)
        return super().unbind(dim)

    def __repr__(self) -> str:  # type: ignore[override]
        """It reads nothing, so that a log line or a traceback costs nothing and cannot fail."""
        name, shape = self.contents.move.name, list(self.span.shape)
        return f"<placeholder of {name!r}: {self.dtype}, {shape}>"

    def follow(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What a function that may make views gives for it, or None if it would make a copy."""
        offset, shape, strides = self.span
        base = torch.empty(self.contents.move.shape, dtype=self.dtype, device="meta")
        result = func(meta := base.as_strided(shape, strides, offset), *args, **kwargs)
        if result is meta:
            return self
        views = result if isinstance(result, tuple | list) else [result]
        if not all(torch._C._is_alias_of(v, base) and v.dtype is base.dtype for v in views):  # type: ignore[attr-defined]
            return None
        followed = [self.contents.view(Geometry(Strided.of(view))) for view in views]
        return type(result)(followed) if views is result else followed[0]

    def with_values(self) -> torch.Tensor:
        """The same view of the values, which must have been read."""
        values, (offset, shape, strides) = self.contents.values, self.span
        assert values is not None
        return values.as_strided(shape, strides, int(values.storage_offset()) + offset)

    def become_real(self) -> None:
        """This very object turns into a plain tensor or parameter, whoever holds it."""
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            real = self.with_values().detach().requires_grad_(self.requires_grad)
            torch._C._swap_tensor_impl(self, real)
        del self.contents, self.geometry
        self.__class__ = nn.Parameter if vars(self).pop("_is_param", False) else torch.Tensor  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [value for value in tensors_in((args, kwargs)) if type(value) is cls]
        if found:
            return found[0].contents.owner.handle(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from C++, which has passed by `__torch_function__`."""
        if func is torch.ops.aten._has_compatible_shallow_copy_type.default:
            return False  # `tensor.data = placeholder` would take memory that is not there

        def real(view: Placeholder) -> torch.Tensor:
            view.contents.owner.expose(view.contents, str(func))
            return view.with_values()

        args, kwargs = tree_map_only(cls, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def tensors_in(value: Any) -> list[Any]:
    """Those among the arguments of a torch function."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = tuple(value.values())
    elif not isinstance(value, tuple | list):
        return []
    return [tensor for item in value if type(item) is not int for tensor in tensors_in(item)]
