"""A model's tensors by name: the views to fill, and how to replace one or give it its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from ..box import Box
from ..catalog import TensorInfo
from ..delta import Delta
from ..errors import MismatchError, quote
from . import dtensor
from .held import Scope
from .memory import has_memory, identity
from .module import modules_under, read_module
from .overlap import overlaps_itself
from .recording import Recording
from .ties import Ties, declare_untied
from .views import read_views

Model = nn.Module | Mapping[str, torch.Tensor] | Recording

T = TypeVar("T")

_HOST = torch.device("cpu")


class Target:
    """A Module's parameters and persistent buffers, a mapping of names to views, or a recording.

    With a `scope`, it may leave out names that are neither in it nor tied to one that is.
    """

    def __init__(self, model: Model, scope: Scope | None = None) -> None:
        self.model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper adds a prefix
        self.is_module = isinstance(self.model, nn.Module)
        if isinstance(self.model, nn.Module):
            self._held = read_module(self.model, scope)
        elif isinstance(self.model, Mapping):
            self._held = read_views(self.model, scope)
        elif isinstance(self.model, Recording):
            self._held = self.model.read()
        else:
            raise TypeError(f"a model is a Module or a dict of tensors, not {type(model).__name__}")
        self.tensors = self._held.tensors  # as the model has them: a DTensor has the whole shape
        self.views = dtensor.shards(self.tensors)  # all that this process holds of each
        self.transient = self._held.transient  # buffers that no checkpoint holds
        self.boxes = self._held.boxes
        # What a recorded engine was offered. It may have passed over some, as other ranks'.
        self.offered: Mapping[str, TensorInfo] = (
            self.model.offered if isinstance(self.model, Recording) else {}
        )
        self._ties: Ties | None = None

    def whole(self) -> Target:
        return self if self._held.is_whole else Target(self.model)

    @property
    def ties(self) -> Ties:
        if self._ties is None:
            self._ties = Ties.among(self.tensors)
        return self._ties

    def spread(self, values: Mapping[str, T]) -> dict[str, T]:
        """`values`, where each further box of a recorded tensor has that of its name."""
        further = ((key, info.name) for key, (info, _) in self.boxes.items())
        return {**values, **{key: values[name] for key, name in further if name in values}}

    def owner(self, name: str) -> nn.Module | None:
        """The module that holds this tensor directly."""
        holder = self._held.holders.get(name)
        return None if holder is None else holder.module

    def is_distributed(self, name: str) -> bool:
        return self.views[name] is not self.tensors[name]

    def parts(self, name: str) -> list[tuple[Box | None, torch.Tensor]]:
        """Each box that is wanted, and the view that it fills. None is the whole tensor."""
        tensor, view = self.tensors[name], self.views[name]
        if view is tensor or view.shape == tensor.shape:
            return [(None, view)]
        if not view.numel():  # on the meta device, it must still be replaced
            nothing = Box.whole((0, *tensor.shape[1:]))
            return [(nothing, view.new_empty(nothing.shape))] if tensor.dim() else []
        return [(box, view.detach()[own]) for box, own in dtensor.boxes(tensor)]

    def home(self, name: str) -> torch.device:
        """Where a tensor on the meta device goes, unless the caller says."""
        return dtensor.device_of(self.tensors[name]) if self.is_distributed(name) else _HOST

    def is_current(self, name: str) -> bool:
        """Whether the model still holds the tensor that it held when it was read."""
        if (holder := self._held.holders.get(name)) is None:
            return True
        now, then = holder.current(), self.tensors[name]
        return now is then or (now is not None and identity(now) == identity(then))

    def replaced(self, names: Collection[str]) -> list[str]:
        """Those that a write would miss: the model has dropped the tensor, or its whole module."""
        gone = set()
        if isinstance(model := self.model, nn.Module):
            attached = {id(None), *map(id, modules_under([model]))}
            if detached := [name for name in names if id(self.owner(name)) not in attached]:
                # The module that took its place may have taken over the tensor.
                held = set(map(identity, (*model.parameters(), *model.buffers())))
                gone = {name for name in detached if identity(self.tensors[name]) not in held}
        return [name for name in names if name in gone or not self.is_current(name)]

    def check_writable(self, name: str) -> None:
        """Refuses a destination that a write would miss, or that cannot hold every value."""
        tensor, cause = self.views[name], None
        if obstacle := self._held.obstacles.get(name):
            cause = f"{obstacle}. Leave it out, or run the engine's loading code again"
        elif nn.parameter.is_lazy(tensor):
            cause = "a lazy module's, with no shape yet. Run the model once first"
        elif not has_memory(tensor) or tensor.is_quantized:
            cause = (
                f"a {type(tensor.data).__name__} with a layout of its own. Load before it is made"
            )
        elif name in self._held.copies:
            cause = "a copy that the model's state_dict() makes. Pass a dict of the real tensors"
        elif overlaps_itself(tensor):
            cause = "an expanded view, whose elements share memory. Clone it first"
        elif tensor.is_meta and name not in self._held.holders:
            cause = "on the meta device, and cannot be replaced. Pass a Module or a dict"
        elif not tensor.is_meta and tensor.numel() and not tensor.untyped_storage().nbytes():
            cause = "a tensor whose memory was freed. Gather or restore it first"
        elif tensor is not self.tensors[name]:
            cause = dtensor.obstacle(self.tensors[name])
        if cause:
            raise MismatchError(
                f"The destination {quote(name)} cannot be loaded into: it is {cause}."
            )

    def materialise(self, names: list[str], values: list[torch.Tensor]) -> None:
        """Replaces a tensor on the meta device. `values` are those of each of its `parts`."""
        if self.is_distributed(names[0]):
            values = [dtensor.from_boxes(self.tensors[names[0]], values)]
        self._replace(names, *values)

    def _replace(self, names: list[str], tensor: torch.Tensor) -> None:
        """Puts one new tensor under all these names. A parameter stays a parameter."""
        old = self.tensors[names[0]]
        if isinstance(old, nn.Parameter):
            trainable = old.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
            if dtensor.is_dtensor(tensor):
                tensor = nn.Parameter(tensor, trainable)
            else:
                tensor = torch.Tensor._make_subclass(type(old), tensor, trainable)
            vars(tensor).update(vars(old))
        self.assign(names, tensor)

    def assign(self, names: list[str], tensor: torch.Tensor) -> None:
        self._ties = None
        for name in names:
            holder = self._held.holders[name]
            self.tensors[name] = holder.entries[holder.key] = tensor
            self.views[name] = dtensor.local(tensor)

    def splits(self, deltas: Mapping[str, Delta]) -> list[list[str]]:
        """The groups of names that must leave a tied tensor to take these. Changes nothing."""
        return self.ties.splits(deltas, self._place) if deltas else []

    def _place(self, name: str) -> tuple[int, str] | None:
        """None where the tensor is another's to replace: an engine's view, or FSDP's shard."""
        if self.owner(name) is None or self.is_distributed(name):
            return None
        holder = self._held.holders[name]
        return id(holder.entries), holder.key

    def untie(self, names: list[str]) -> None:
        """Gives these names a copy of the tensor that they share with others."""
        with torch.inference_mode(False):
            copy = self.tensors[names[0]].detach().clone()
            if copy.is_cuda:  # a request on another stream may read it at once
                torch.cuda.current_stream(copy.device).synchronize()
            self._replace(names, copy)

    def declare_untied(self) -> None:
        if isinstance(self.model, nn.Module):
            declare_untied(self.model)

    @contextmanager
    def untying(self, deltas: Mapping[str, Delta]) -> Iterator[None]:
        """Unties what these change differently, and ties it again if the block fails."""
        groups = self.splits(deltas)
        tied = [self.tensors[names[0]] for names in groups]
        try:
            for names in groups:
                self.untie(names)
            yield
        except BaseException:
            for names, tensor in zip(groups, tied, strict=True):
                self.assign(names, tensor)
            raise
        if groups:
            self.declare_untied()
