"""Sees each torch call of an engine's loading code, and puts off the copies from placeholders.

Every architecture has its own rules for names, packing and shards, but all end in `copy_` from a
view of a stored tensor to a view of a parameter. Any other use of either gets real values first.
It is a function mode, since a dispatch mode costs several times as much and misses `data_ptr()`.
"""

from __future__ import annotations

import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..bits import row_major_strides
from ..dtypes import CASTABLE
from ..plan.moves import Move
from ..target.dtensor import local
from ..target.memory import has_memory
from ..target.overlap import overlaps_itself
from ..target.recording import Recording, Write, storage_key
from ..target.strided import Strided, strided
from . import functions as f
from .backlog import Backlog, narrowed
from .functions import ALWAYS_VIEWS, COPY, DESCRIBING, GET_ITEM
from .placeholder import Contents, Geometry, Placeholder, tensors_in

_are_ints = frozenset([int]).issuperset


class Recorder(TorchFunctionMode):
    def __init__(self, recording: Recording, backlog: Backlog) -> None:
        super().__init__()
        self._recording, self._backlog = recording, backlog
        self._lock, self._eager = threading.RLock(), ExitStack()
        self._exported: set[int] = set()  # storages that numpy or the like can read at any time
        self.changed: list[Contents] = []  # held, so that a later lookup sees the change

    def __enter__(self) -> Recorder:
        # Compiled code would read a parameter unseen. Importing the compiler takes a second.
        if "torch._dynamo" in sys.modules:
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()  # type: ignore[no-any-return, no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        with self._eager:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A mixture of experts comes here a million times, nearly always for these first lines.
        if not kwargs and args and type(args[0]) is not Placeholder:
            if func in DESCRIBING or (func is GET_ITEM and type(args[1]) is int):
                return func(*args)
            if func is COPY and len(args) == 2:
                with self._lock:
                    return self._copy(args[0], args[1], True, COPY)
            if func in ALWAYS_VIEWS and (len(args) == 1 or _are_ints(map(type, args[1:]))):
                return func(*args)
        with self._lock:
            return self._call(func, args, kwargs or {}, may_wait=True)

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        # A write cannot wait here, as no mode would see this thread read it.
        with self._lock:
            return self._call(func, args, kwargs, may_wait=False)

    def expose(self, contents: Contents, operation: str) -> None:
        with self._lock:
            self._backlog.read(contents)
            self._recording.transformed.setdefault(contents.move.info.name, operation)
            self.changed.append(contents)

    def note_kept(self, contents: Contents) -> None:
        move, values = contents.move, contents.values
        if values is not None and values.numel():
            if contents.order is not None:
                values = values.movedim(tuple(range(values.dim())), contents.order)
            write = Write(storage_key(values), Strided.of(values), move.dtype, is_kept=True)
            write.name, write.box = move.info.name, move.part
            self._recording.add(write, values)

    def _call(self, func: Any, args: Any, kwargs: Any, may_wait: bool) -> Any:
        if func is COPY and len(args) > 1:
            return self._copy(
                args[0], args[1], may_wait, lambda *both: func(*both, *args[2:], **kwargs)
            )
        first: Any = args[0] if args else None
        if func is f.SET_ITEM and f.is_basic(args[1]) and self._is_memory(first):
            self._copy(first[args[1]], args[2], may_wait, lambda to, x: func(to, ..., x))
            return None
        if func in f.FILLING and self._is_memory(first):
            self._overwrite(first)
            return self._use(func, args, kwargs, spared=first)
        if func in f.VIEWS_AS and len(args) == 2:
            func, args = f.VIEWS_AS[func], (first, args[1].shape)
        if func in DESCRIBING or func in f.MARKING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if isinstance(first, torch.Tensor) and not tensors_in((args[1:], kwargs)):
            shortcut = self._of_placeholder if type(first) is Placeholder else self._of_tensor
            if (result := shortcut(func, first, args[1:], kwargs)) is not None:
                return result
        return self._use(func, args, kwargs)

    def _is_memory(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and has_memory(value)

    def _of_placeholder(self, func: Any, view: Any, args: Any, kwargs: Any) -> Any:
        """The result, if it takes no values."""
        with torch._C.DisableTorchFunctionSubclass():
            if view.requires_grad and torch.is_grad_enabled() and f.name_of(func) != "data":
                return None
        if func in ALWAYS_VIEWS or func in f.MAYBE_VIEWS:
            is_view = func is not GET_ITEM or f.is_basic(args[0])
            result = view.follow(func, args, kwargs) if is_view else None
            if result is None and func is torch.Tensor.contiguous and not (args or kwargs):
                return self._packed(view, view.dtype, view.device)
            return result
        if func in f.IMITATING:
            like = torch.empty_strided(*view.span[1:], dtype=view.dtype, device=view.device)
            return func(like, *args, **kwargs)
        if func in f.CONVERTING and "memory_format" not in kwargs:
            empty = torch.empty(0, dtype=view.dtype, device=view.device)
            if (result := func(empty, *args, **kwargs)) is empty:
                return view
            if view.span.is_in_order:  # or the result would keep its order, and not be row-major
                return self._packed(view, result.dtype, result.device)
        return None

    def _packed(self, view: Placeholder, dtype: torch.dtype, device: torch.device) -> Any:
        """A row-major copy of a box, cast or moved, is a placeholder with contents of its own."""
        contents, span = view.contents, view.span
        if contents.values is not None or not _casts_once(contents.move, dtype):
            return None
        dense = row_major_strides(span.shape)
        found = contents.box_for(view.geometry, span.shape, dense)
        if found is None or device.type not in ("cpu", "cuda"):
            return None
        box, shape, strides = found
        move = narrowed(contents.move, box, shape, dtype, device)
        own = self._backlog.hand_out(move, contents.owner)
        if not Strided(0, shape, strides).is_in_order:
            own.order = tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
        return own.view(Geometry(Strided(0, span.shape, dense)))

    def _of_tensor(self, func: Any, tensor: torch.Tensor, args: Any, kwargs: Any) -> Any:
        """The result, if it does not depend on the tensor's values."""
        if func in ALWAYS_VIEWS or func in f.IMITATING:
            return func(tensor, *args, **kwargs)
        if func in f.MAYBE_VIEWS and has_memory(tensor) and storage_key(tensor) in self._recording:
            with suppress(RuntimeError, IndexError):  # the real call raises it better
                meta = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
                if torch._C._is_alias_of(func(meta, *args, **kwargs), meta):  # type: ignore[attr-defined]
                    return func(tensor, *args, **kwargs)
        elif func in f.CONVERTING and "memory_format" not in kwargs and has_memory(tensor):
            empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            if (result := func(empty, *args, **kwargs)) is empty:
                return tensor
            # vLLM compares a head with the embedding on the host, and keeps neither copy.
            if result.is_cpu and result.dtype is tensor.dtype and not tensor.is_cpu:
                self._backlog.run(self._recording.touching(tensor))
                return func(tensor, *args, **kwargs)
        return None

    def _copy(self, to: torch.Tensor, values: Any, may_wait: bool, copy: Any) -> Any:
        if not has_memory(to):
            return self._use(copy, (to, values), {}, operation="copy_")
        is_ours = type(values) is Placeholder and values.contents.owner is self
        if is_ours and (move := self._record(to, values)):
            write, contents = self._recording.writes[-1], values.contents
            if to.is_meta:
                return copy(to, torch.empty_like(to))
            # A dispatch mode of the engine's own is there to see the copy.
            if contents.values is not None or torch._C._len_torch_dispatch_stack():
                self._backlog.read(contents)
                return copy(to, values.with_values())
            self._backlog.add(write, move)
            if not may_wait or write.storage in self._exported:
                self._backlog.run([write])
            return to
        if self._is_memory(values) and _is_same(to, values):
            return copy(to, values)
        if is_ours and not values.span.numel:
            return copy(to, torch.empty(values.shape, dtype=values.dtype, device=values.device))
        self._overwrite(to)
        return self._use(copy, (to, values), {}, spared=to, operation="a reshaping copy")

    def _record(self, to: torch.Tensor, values: Placeholder) -> Move | None:
        """The move that makes this copy, if one can. Earlier writes to its place are run."""
        move, dtype, own = values.contents.move, to.dtype, (to.shape, to.stride())
        if to.is_quantized or to.is_conj() or to.is_neg():
            return None
        if to.requires_grad and torch.is_grad_enabled():
            return None
        if not (dtype is move.dtype or _casts_once(move, dtype)):
            return None
        if (found := values.contents.box_for(values.geometry, *own)) is None:
            return None
        if not to.is_contiguous() and overlaps_itself(to):
            return None
        box, shape, strides = found
        span = strided((to.storage_offset(), shape, strides))
        to.data_ptr()  # so that a block around this one runs its own writes to that place
        into = to.detach() if own == (shape, strides) else to.detach().as_strided(shape, strides)
        move = narrowed(move, box, shape, dtype, to.device, into)
        write = Write(storage_key(to), span, dtype, move.info.name, move.part)
        if earlier := self._recording.add(write, to):
            self._backlog.run(earlier)
        return move

    def _overwrite(self, to: torch.Tensor) -> None:
        if to.numel():
            write = Write(storage_key(to), Strided.of(to), to.dtype)
            self._backlog.run(self._recording.add(write, to))

    def _use(
        self, func: Any, args: Any, kwargs: Any, spared: object = None, operation: str = ""
    ) -> Any:
        """Calls any function, on real values. `spared` is only written to, and is ready for it."""
        if func == f.SET_DATA and all(map(self._is_memory, args)) and _is_same(*args):
            return func(*args)
        is_blind = func in f.INSPECTING or func in f.ADDRESSING
        operation = "" if is_blind else operation or f.name_of(func)
        views: list[Placeholder] = []
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) is not Placeholder:
                if tensor is not spared:
                    self._settle(tensor, func, operation)
            elif tensor.contents.owner is self:
                views.append(tensor)
        if not views:
            return func(*args, **kwargs)

        used = [view.contents for view in views]
        for contents in used:
            self._backlog.read(contents)
            if func == f.SET_DATA and views[0] is not args[0]:
                self.note_kept(contents)
                self.changed.append(contents)
            elif operation:
                self._recording.transformed.setdefault(contents.move.info.name, operation)
        for view in views:
            with torch._C.DisableTorchFunctionSubclass():
                is_changed = f.is_in_place(func) and view is next(iter(args), view)
                if type(view) is Placeholder and (is_changed or view.requires_grad):
                    self.expose(view.contents, f.name_of(func))
                    view.become_real()
        ours = {id(view): view.with_values() for view in views if type(view) is Placeholder}
        before = [contents.values._version for contents in used]  # type: ignore[union-attr]
        args, kwargs = tree_map_only(Placeholder, lambda v: ours.get(id(v), v), (args, kwargs))
        result = func(*args, **kwargs)
        shared = {storage_key(tensor) for tensor in tensors_in(result) if has_memory(tensor)}
        for contents, version in zip(used, before, strict=True):
            assert contents.values is not None
            may_change = func in f.EXPORTING or storage_key(contents.values) in shared
            if may_change or func in f.ADDRESSING or contents.values._version != version:
                self.changed.append(contents)
        return result

    def _settle(self, tensor: torch.Tensor, func: Any, operation: str) -> None:
        """Runs the writes that a use of this tensor could see."""
        if not has_memory(tensor := local(tensor)):
            self._backlog.run(self._backlog.waiting())  # a wrapper may hold any tensor
            return
        if func in f.EXPORTING:
            self._exported.add(storage_key(tensor))
        if func in f.ADDRESSING:
            writes = self._recording.within(storage_key(tensor))
        else:
            writes = self._recording.touching(tensor)
        self._backlog.run(writes)
        for write in writes if operation else ():
            write.spoiled_by = write.spoiled_by or operation


def _casts_once(move: Move, dtype: torch.dtype) -> bool:
    """Whether reading straight to this dtype gives the bits of casting the move's result."""
    is_stored = not move.is_computed and move.dtype is move.info.dtype
    return dtype is move.dtype or (is_stored and CASTABLE.keys() >= {move.dtype, dtype})


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    places = [(storage_key(each), each.dtype, Strided.of(each)) for each in (one, other)]
    return places[0] == places[1]
