"""The tensors of a dict of views."""

from collections.abc import Mapping, MutableMapping

import torch

from .held import Entry, Held, Scope
from .memory import start_of


def read_views(views: Mapping[str, torch.Tensor], scope: Scope | None) -> Held:
    tensors = dict(views)
    if not all(issubclass(kind, torch.Tensor) for kind in set(map(type, tensors.values()))):
        name = next(n for n, value in tensors.items() if not isinstance(value, torch.Tensor))
        raise TypeError(
            f"the destination of {name!r} is a {type(tensors[name]).__name__}, not a tensor"
        )
    if scope is not None:
        heads = tuple(prefix + mark for prefix in scope.prefixes for mark in "./")
        names = [*scope.names, *scope.prefixes, *(n for n in tensors if n.startswith(heads))]
        starts = {start_of(tensors[name]) for name in names if name in tensors}
        tensors = {name: tensor for name, tensor in tensors.items() if start_of(tensor) in starts}
    holders = {n: Entry(views, n) for n in tensors} if isinstance(views, MutableMapping) else {}
    return Held(tensors, holders, is_whole=len(tensors) == len(views))
