"""The tensors of a model, by name: which are tied, which are on meta, and how to replace one."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..bits import is_wrapper
from ..errors import MismatchError, quote
from .overlap import overlaps_itself

Model = nn.Module | Mapping[str, torch.Tensor]


class Destinations:
    """A Module's parameters and persistent buffers, or a mapping of names to views."""

    def __init__(self, model: Model) -> None:
        self.model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper adds a prefix
        # Where each name's tensor is kept, so that it can be replaced.
        self._holders: dict[str, tuple[MutableMapping[str, Any], str]] = {}
        self._owners: dict[int, nn.Module] = {}  # by the id of a holder
        self.transient: dict[str, torch.Tensor] = {}  # buffers that no checkpoint holds
        if isinstance(self.model, nn.Module):
            self.tensors = self._read_module(self.model)
        elif isinstance(self.model, Mapping):
            self.tensors = dict(self.model)
            for name, tensor in self.tensors.items():
                if not isinstance(tensor, torch.Tensor):
                    raise TypeError(
                        f"the destination of {name!r} is a {type(tensor).__name__}, not a tensor"
                    )
                if isinstance(self.model, MutableMapping):
                    self._holders[name] = self.model, name
        else:
            raise TypeError(f"a model is a Module or a dict of tensors, not {type(model).__name__}")

    def _read_module(self, model: nn.Module) -> dict[str, torch.Tensor]:
        owned: dict[str, torch.Tensor] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for holder in (module._parameters, module._buffers):
                self._owners[id(holder)] = module
                for key, tensor in holder.items():
                    if tensor is not None:
                        name = f"{path}.{key}" if path else key
                        owned[name], self._holders[name] = tensor, (holder, key)
        # Names come from the state dict, since a wrapper's hooks can change them.
        state = model.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        saved, path_of = set(map(id, tensors.values())), {id(t): name for name, t in owned.items()}
        self.transient = {name: t for name, t in owned.items() if id(t) not in saved}
        for name, tensor in tensors.items():
            if name not in owned and id(tensor) in path_of:
                self._holders[name] = self._holders[path_of[id(tensor)]]
        self._copies = {
            name
            for name, tensor in tensors.items()
            if id(tensor) not in path_of and not _is_view_of_any(tensor, owned)
        }
        return tensors

    def ties(self) -> list[list[str]]:
        """The groups of names that are one tensor."""
        groups = defaultdict(list)
        for name, tensor in self.tensors.items():
            groups[identity(tensor)].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def owner(self, name: str) -> nn.Module | None:
        """The module that holds this tensor directly."""
        return self._owners.get(id(self._holders[name][0])) if name in self._holders else None

    def is_current(self, name: str) -> bool:
        """Whether the model still holds the tensor that it held when it was read."""
        if name not in self._holders:
            return True
        holder, key = self._holders[name]
        now, then = holder.get(key), self.tensors[name]
        return now is then or (now is not None and identity(now) == identity(then))

    def check_writable(self, name: str) -> None:
        """Refuses a destination that a write would miss, or that cannot hold every value."""
        tensor, cause = self.tensors[name], None
        if nn.parameter.is_lazy(tensor):
            cause = "a lazy module's, with no shape yet. Run the model once first"
        elif type(tensor).__name__ == "DTensor":
            cause = "a DTensor. Pass each rank's to_local() view, and its part as slices="
        elif is_wrapper(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            cause = (
                f"a {type(tensor.data).__name__} with a layout of its own. Load before it is made"
            )
        elif isinstance(self.model, nn.Module) and name in self._copies:
            cause = "a copy that the model's state_dict() makes. Pass a dict of the real tensors"
        elif overlaps_itself(tensor):
            cause = "an expanded view, whose elements share memory. Clone it first"
        elif tensor.is_meta and name not in self._holders:
            cause = "on the meta device, and cannot be replaced. Pass a Module or a dict"
        elif not tensor.is_meta and tensor.numel() and not tensor.untyped_storage().nbytes():
            cause = "a tensor whose memory was freed. Gather or restore it first"
        if cause:
            raise MismatchError(
                f"The destination {quote(name)} cannot be loaded into: it is {cause}."
            )

    def replace(self, names: list[str], tensor: torch.Tensor) -> None:
        """Puts one new tensor under all these names. A parameter stays a parameter."""
        old = self.tensors[names[0]]
        if isinstance(old, nn.Parameter):
            trainable = old.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
            tensor = torch.Tensor._make_subclass(type(old), tensor, trainable)
            vars(tensor).update(vars(old))
        self.assign(names, tensor)

    def assign(self, names: list[str], tensor: torch.Tensor) -> None:
        for name in names:
            holder, key = self._holders[name]
            self.tensors[name] = holder[key] = tensor

    def can_untie(self, groups: list[list[str]]) -> bool:
        """Not in a dict, whose views an engine owns, nor where one module has several names."""
        if any(self.owner(name) is None for names in groups for name in names):
            return False
        places = [
            {(id(self._holders[n][0]), self._holders[n][1]) for n in names} for names in groups
        ]
        return sum(map(len, places)) == len(set().union(*places))

    def untie(self, names: list[str]) -> None:
        """Gives these names a copy of the tensor that they share with others."""
        with torch.inference_mode(False):
            copy = self.tensors[names[0]].detach().clone()
            if copy.is_cuda:  # a request on another stream may read it at once
                torch.cuda.current_stream(copy.device).synchronize()
            self.replace(names, copy)

    def declare_untied(self) -> None:
        """Keeps transformers from tying them again, and from saving a config that says they are."""
        tied = {name: names[0] for names in self.ties() for name in names}
        declared = getattr(self.model, "all_tied_weights_keys", {})
        for name in [n for n, to in declared.items() if tied.get(n, n) != tied.get(to, to)]:
            del declared[name]
        config = getattr(self.model, "config", None)
        # T5 and its relatives also scale their output by this flag, so there it must stay.
        if declared or getattr(config, "is_encoder_decoder", False):
            return
        for own in (config, getattr(config, "text_config", None)):
            if own is not None and getattr(own, "tie_word_embeddings", False):
                own.tie_word_embeddings = False

    @contextmanager
    def untying(self, groups: list[list[str]]) -> Iterator[None]:
        """Unties each group, and ties it again if the block fails."""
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


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements, as two entries of a state dict can be."""
    is_plain = not nn.parameter.is_lazy(tensor) and not is_wrapper(tensor)
    if not is_plain or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    storage = tensor.untyped_storage()._cdata  # meta tensors have no address, but do have this
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_view_of_any(tensor: torch.Tensor, owned: dict[str, torch.Tensor]) -> bool:
    plain = [
        t for t in (tensor, *owned.values()) if not is_wrapper(t) and t.layout == torch.strided
    ]
    if not plain or plain[0] is not tensor:
        return False
    storage = tensor.untyped_storage()._cdata
    return any(t.untyped_storage()._cdata == storage for t in plain[1:])
