"""Views of this rank's parameters under the checkpoint's names, or the reason why there is none."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import torch
from torch import nn

from ...box import Box
from ...errors import DeviceError, quote
from ...target.pieces import CopiedBox, merged
from ...target.recording import Recording
from .parameters import Parameter
from .protocol import NotSwappable


@dataclass(frozen=True)
class Views:
    """What one LoraSwapper takes: at most one block of each checkpoint tensor."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    slices: dict[str, Box] = field(default_factory=dict)
    are_idle: bool = False  # whether no request reads them, so that they can be written ahead


class Packing:
    """Where an engine keeps each layer's plain weights. Unless it packs them, that is the layer."""

    def __contains__(self, layer: nn.Module) -> bool:
        return False

    def tensor(self, layer: nn.Module, leaf: str) -> torch.Tensor:
        """The one to edit. Its values are there once `unpack` has been called."""
        parameter: torch.Tensor = getattr(layer, leaf)
        return parameter.data

    def unpack(self, layer: nn.Module) -> None:
        pass

    def repack(self, layer: nn.Module) -> None:
        pass

    def is_idle(self, layer: nn.Module, leaf: str) -> bool:
        """Whether requests read only a packed copy of this tensor."""
        return False

    def pack_ahead(self, layers: Iterable[nn.Module]) -> None:
        """Packs idle layers beside those that serve. Their next `repack` only puts that in use."""

    def drop_ahead(self) -> None:
        """Frees what is packed and not in use."""


class Placement:
    def __init__(
        self,
        engine: str,
        parameters: list[Parameter],
        recording: Recording,
        prepacked: Packing,
        heads: Mapping[nn.Module, nn.Module],
    ) -> None:
        """`heads`: each tied head that may be given a weight of its own, and its embedding."""
        self._engine, self._prepacked, self._heads = engine, prepacked, heads
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._homes = {p.name: (p.module, p.leaf) for p in parameters}
        self._spoiled = {p.name: p.spoiled_by for p in parameters}
        self._transformed = dict(recording.transformed)
        pieces, placed = defaultdict(list), set(recording.writes)  # not those of other checkpoints
        for parameter in parameters:
            for write in parameter.writes:
                if write in placed and write.name and write.dtype is parameter.dtype:
                    pieces[write.name].append(write.piece(parameter.name, parameter.span.offset))
                    placed.remove(write)
        for write in placed:
            if write.name and not write.is_kept:
                self._transformed.setdefault(write.name, "a copy to outside its parameters")
        self._pieces = {name: merged(own) for name, own in pieces.items()}

    def name_heads(self, ties: Iterable[list[str]]) -> None:
        """Binds the name of each tied head, which the checkpoint omits or the engine skips."""
        for names in ties:
            for head, embedding in self._heads.items():
                first = next((n for n in names if embedding in self._layers([n])), None)
                if first is None:
                    continue
                for name in (name for name in names if name not in self._pieces):
                    pieces, key = self._pieces[first], f"head of {first}"
                    self._homes[key] = head, "weight"
                    self._parameters[key] = self._parameters[pieces[0].home]
                    self._pieces[name] = [replace(piece, home=key) for piece in pieces]
            # Some models have one module for both, so the names are one tensor for good.
            if first := next((name for name in names if name in self._pieces), None):
                for name in names:
                    self._pieces.setdefault(name, self._pieces[first])

    def check(self, names: Iterable[str], elsewhere: Collection[str]) -> None:
        """`elsewhere`: the names that are other ranks' to hold."""
        for name in names:
            reason = self._obstacle(name)
            if reason is None and name not in self._pieces and name not in elsewhere:
                reason = f"{self._engine} copied it into none of the model's parameters"
            if reason:
                raise NotSwappable(
                    f"{quote(name)} cannot be updated in place: {reason}. Use an adapter that "
                    "leaves it alone, or start without swaps and name the adapter as lora in the "
                    "extra config."
                )

    def needs_reload(self, names: Iterable[str]) -> bool:
        return any(map(self._obstacle, names))

    def _obstacle(self, name: str) -> str | None:
        if operation := self._transformed.get(name):
            return f"{self._engine} transforms it as it loads (with {operation})"
        for piece in self._pieces.get(name, ()):
            parameter = self._parameters[piece.home]
            if operation := self._spoiled[parameter.name]:
                return f"{self._engine} repacks or copies it after loading (with {operation})"
            is_followed = parameter.module in self._prepacked or parameter.module in self._heads
            if not (is_followed or parameter.is_in_place()):
                return f"{self._engine} repacks or moves it after loading"
        return None

    def views(self) -> list[Views]:
        """Several where a rank holds separate blocks of one tensor, as of a fused q, k and v."""
        usable = {name: own for name, own in self._pieces.items() if not self._obstacle(name)}
        result = []
        for are_idle in (False, True):
            alike = (
                [piece for piece in own if self._is_idle(*self._homes[piece.home]) == are_idle]
                for own in usable.values()
            )
            for pieces in zip_longest(*alike):
                result.append(views := Views(are_idle=are_idle))
                for name, piece in zip(usable, pieces, strict=True):
                    if piece is not None:
                        views.tensors[name], views.slices[name] = self._view(piece), piece.part
        return result

    def _is_idle(self, layer: nn.Module, leaf: str = "weight") -> bool:
        return layer not in self._heads and self._prepacked.is_idle(layer, leaf)

    def _view(self, piece: CopiedBox[str]) -> torch.Tensor:
        tensor, (offset, shape, strides) = (
            self._prepacked.tensor(*self._homes[piece.home]),
            piece.span,
        )
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    def _layers(self, names: Iterable[str]) -> set[nn.Module]:
        return {self._homes[p.home][0] for name in names for p in self._pieces.get(name, ())}

    def unpack(self, names: Iterable[str]) -> None:
        for layer in self._layers(names):
            self._prepacked.unpack(layer)

    def repack(self, names: Iterable[str]) -> None:
        for layer in self._layers(names):
            self._prepacked.repack(layer)

    def pack_ahead(self, names: Iterable[str]) -> None:
        self._prepacked.pack_ahead(filter(self._is_idle, self._layers(names)))

    def drop_ahead(self) -> None:
        self._prepacked.drop_ahead()

    @property
    def can_untie(self) -> bool:
        return any(head.weight is embedding.weight for head, embedding in self._heads.items())

    def untie(self) -> None:
        """The head moves, not the embedding: logits are computed outside captured graphs."""
        for head, embedding in self._heads.items():
            tied = embedding.get_parameter("weight")
            try:
                own = nn.Parameter(tied.data.clone(), requires_grad=False)
            except torch.OutOfMemoryError:
                raise DeviceError(
                    "The adapter unties the head from the embedding, and the GPU has no room for a "
                    "second copy. Lower --gpu-memory-utilization."
                ) from None
            vars(own).update(vars(tied))
            head.weight = own

    def tie(self) -> None:
        for head, embedding in self._heads.items():
            head.weight = embedding.weight
