"""The tensors of a Module. For a part of it, only the submodules that hold that part are read.

Nothing is remembered from one load to the next, so the model may change in any way between them.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .held import Entry, Held, Scope
from .memory import start_of, storage_of, storage_users

Path = tuple[str, ...]


def read_module(model: nn.Module, scope: Scope | None) -> Held:
    paths = [Path()] if scope is None else _paths_to(model, [*scope.prefixes, *scope.names])
    if paths == [()]:
        return _read(model, paths)
    # Asked first, since reading makes references of its own.
    may_be_shared = any(_may_be_shared(model, path) for path in paths)
    held = _read(model, paths)
    if may_be_shared:
        starts = set(map(start_of, held.tensors.values()))
        if _count([model], starts) > _count([_at(model, path) for path in paths], starts):
            return _read(model, [()])
    return held


def _read(model: nn.Module, paths: list[Path]) -> Held:
    tensors: dict[str, torch.Tensor] = {}
    owned: dict[str, torch.Tensor] = {}
    holders: dict[str, Entry] = {}
    for path in paths:
        root, head = _at(model, path), ".".join(path)
        # Names come from the state dict, since a wrapper's hooks can change them. It comes first,
        # since FSDP's hooks put the shards back in place of gathered parameters.
        prefix: dict[str, Any] = {"prefix": f"{head}."} if path else {}
        state = root.state_dict(keep_vars=True, **prefix)
        tensors |= {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        for inner, module in root.named_modules(prefix=head, remove_duplicate=False):
            for entries in (module._parameters, module._buffers):
                for key, tensor in entries.items():
                    if tensor is not None:
                        name = f"{inner}.{key}" if inner else key
                        owned[name], holders[name] = tensor, Entry(entries, key, module)
    saved, name_of = set(map(id, tensors.values())), {id(t): name for name, t in owned.items()}
    made = {}
    for name, tensor in tensors.items():
        if id(tensor) not in name_of:
            made[name] = tensor
        elif name not in owned:
            holders[name] = holders[name_of[id(tensor)]]
    storages = set(map(storage_of, owned.values())) if made else ()
    return Held(
        tensors,
        holders,
        is_whole=paths == [()],
        transient={name: tensor for name, tensor in owned.items() if id(tensor) not in saved},
        copies={name for name, tensor in made.items() if storage_of(tensor) not in storages},
    )


def _at(module: Any, path: Path) -> nn.Module:
    for key in path:
        module = module._modules[key]
    return module  # type: ignore[no-any-return]


def _paths_to(model: nn.Module, names: Iterable[str]) -> list[Path]:
    """The smallest submodules whose state dicts hold these names, none inside another."""
    paths: dict[Path, None] = {}
    for name in names:
        module, path = model, Path()
        for key in name.split("."):
            if path in paths or not _keeps_names(module) or module._modules.get(key) is None:
                break
            module, path = _at(module, (key,)), (*path, key)
        paths[path] = None
    return [path for path in paths if not any(path[:n] in paths for n in range(len(path)))]


def _keeps_names(module: nn.Module) -> bool:
    """Whether its state dict is just its own tensors and its children's state dicts."""
    return (
        not (module._state_dict_hooks or module._state_dict_pre_hooks)
        and getattr(module.state_dict, "__func__", None) is nn.Module.state_dict
        and type(module)._save_to_state_dict is nn.Module._save_to_state_dict
        and isinstance(module._modules, dict)
    )


def _references(entries: Mapping[str, object], key: str) -> int:
    return sys.getrefcount(entries[key])


_ONE_REFERENCE = _references({"": object()}, "")
_ONE_USER = storage_users(torch.empty(1, device="meta"))


def _may_be_shared(module: Any, path: Path) -> bool:
    """False if nothing else refers to the submodule, its tensors or their memory.

    Then no name outside it can be tied to one inside, and the rest of the model needs no look.
    """
    for kind in ("_modules",) if path else ("_parameters", "_buffers", "_modules"):
        if _references(vars(module), kind) > _ONE_REFERENCE:
            return True
        if not isinstance(entries := vars(module)[kind], dict):  # TorchScript's
            return True
        for key in path[:1] or [key for key in entries if entries[key] is not None]:
            if _references(entries, key) > _ONE_REFERENCE:
                return True
            if kind == "_modules":
                if _may_be_shared(entries[key], path[1:]):
                    return True
            elif storage_users(entries[key]) > _ONE_USER:
                return True
    return False


def _count(roots: list[nn.Module], starts: set[tuple[int, int]]) -> int:
    """How many names under these modules have a tensor that starts at one of `starts`."""
    tensors = list[Any]()
    for module in modules_under(roots):
        tensors += module._parameters.values()
        if module._buffers:
            tensors += module._buffers.values()
    return sum([start_of(tensor) in starts for tensor in tensors if tensor is not None])


def modules_under(roots: list[nn.Module]) -> list[nn.Module]:
    """With repeats. Unlike `modules()`, it makes no names, which would take most of the time."""
    modules = list(roots)
    for module in modules:
        if module._modules:
            modules += [child for _, child in module._modules.items() if child is not None]
    return modules
