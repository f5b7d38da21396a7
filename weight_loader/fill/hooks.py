"""Lets a Module's own loading code rename or remake the tensors that do not fit as they are."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ..catalog import NameIndex, TensorInfo, in_memory
from ..errors import MismatchError
from ..execute import Executor
from ..plan.moves import make_move
from ..plan.options import Options


class _HooksOnly(nn.Module):
    """Comes just before nn.Module in a class's order, so that nothing is copied yet."""

    def _load_from_state_dict(self, *arguments: Any, **_: Any) -> None:
        for hook in _own_hooks(self):
            hook(*arguments)


def _own_hooks(module: nn.Module) -> list[Any]:
    """Not FSDP's, whose names and shards the Target has seen to."""
    hooks = module._load_state_dict_pre_hooks.values()
    return [hook for hook in hooks if not str(hook.__module__).startswith("torch.distributed")]


def _has_own_code(module: nn.Module) -> bool:
    is_overridden = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return is_overridden or bool(_own_hooks(module))


def run_load_hooks(
    model: nn.Module, pairs: dict[str, TensorInfo], unfit: Collection[str], options: Options
) -> dict[str, TensorInfo]:
    """`pairs`, as the modules above the `unfit` names make them. Their tensors go via the host."""
    modules: dict[str, nn.Module] = {}
    for name in unfit:
        module: nn.Module | None = model
        path = ""
        for key in name.split("."):
            if module is None:
                break
            if _has_own_code(module):
                modules[path] = module
            module, path = module._modules.get(key), f"{path}{key}."
    index = NameIndex(pairs if modules else ())
    names = {name for path in modules for name in index.starting_with(path)}
    if not names:
        return pairs
    moves = [make_move(name, info) for name, info in pairs.items() if name in names]
    with torch.inference_mode(False):  # so that a change in place shows in `_version`
        state = Executor().load(moves, options.alone())
        before = {id(t): (t, t._version, pairs[name]) for name, t in state.items()}
        for path, module in sorted(modules.items()):
            _run(module, state, path)
    made = {name: info for name, info in pairs.items() if name not in names}
    for name, tensor in state.items():
        _, version, info = before.get(id(tensor), (None, None, None))
        made[name] = info if info and version == tensor._version else in_memory(name, tensor)
    return made


def _run(module: nn.Module, state: dict[str, torch.Tensor], path: str) -> None:
    kind, errors = type(module), list[str]()
    bases = (_HooksOnly,) if kind is nn.Module else (kind, _HooksOnly)
    module.__class__ = type(kind.__name__, bases, {})
    try:
        with torch.no_grad():
            module._load_from_state_dict(state, path, {}, True, [], [], errors)
    finally:
        module.__class__ = kind
    if errors:
        raise MismatchError(f"{kind.__name__} refuses the checkpoint: {' '.join(errors)}")
