"""Finds the modules that have loading code of their own: hooks, an override, or extra state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from torch import nn

from ..catalog import NameIndex
from .match import Match

# These wrappers are in a module's path, but not in the names of its state dict.
_UNNAMED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PLAIN = nn.Module._load_from_state_dict, nn.Module.set_extra_state


@dataclass(frozen=True)
class Hooked:
    """The part of a load that is left to the model."""

    found: Match
    roots: dict[str, nn.Module]  # by their prefixes; none is inside another
    names: NameIndex | None  # the selection's, or None if it is the whole model
    is_overridden: bool = False  # only the model's own `load_state_dict` can make the names fit


def split_off_hooked(found: Match, strict: bool) -> tuple[Match, Hooked | None]:
    """What is filled directly, and what is not."""
    if not isinstance(model := found.target.model, nn.Module):
        return found, None
    names = None if found.is_whole else NameIndex([*found.expected, *found.pairs, *found.spare])
    unfit = cache(partial(_unfit, found))
    if _overrides_loading(model) and strict and found.is_whole and unfit().position:
        return _split(Hooked(found, {"": model}, names, is_overridden=True))
    if not (roots := dict(_roots(model, "", names, unfit))):
        return found, None
    for tied in found.target.ties:
        if len({name.startswith(tuple(roots)) for name in tied}) > 1:
            return _split(Hooked(found, {"": model}, names))
    return _split(Hooked(found, roots, names))


def children(
    module: nn.Module, prefix: str, names: NameIndex | None
) -> Iterator[tuple[str, nn.Module, str]]:
    """Each child that the selection reaches: its key, itself, and the prefix of its names."""
    for key, child in module._modules.items():
        inner = prefix if key in _UNNAMED else f"{prefix}{key}."
        if child is not None and (names is None or names.has_any(inner)):
            yield key, child, inner


def _roots(
    module: nn.Module, prefix: str, names: NameIndex | None, unfit: Callable[[], NameIndex]
) -> Iterator[tuple[str, nn.Module]]:
    homes = _homes_of_code(module)
    # What torch's own layers do, such as BatchNorm, is only to mend what does not fit.
    is_foreign = any(not home.startswith(("torch.nn.", "torch.jit.")) for home in homes)
    if is_foreign or (homes and unfit().has_any(prefix)):
        yield prefix, module
    elif module._modules:
        for _, child, inner in children(module, prefix, names):
            yield from _roots(child, inner, names, unfit)


def _homes_of_code(module: Any) -> list[str]:
    """The Python modules that its loading code comes from. The Target does the work of FSDP's."""
    methods = module._load_from_state_dict, module.set_extra_state
    code = [method for method in methods if getattr(method, "__func__", None) not in _PLAIN]
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
        code += module._load_state_dict_pre_hooks.values()
        code += module._load_state_dict_post_hooks.values()
    homes = [str(getattr(function, "__module__", "")) for function in code]
    return [home for home in homes if not home.startswith("torch.distributed")]


def _overrides_loading(model: nn.Module) -> bool:
    return not str(getattr(model.load_state_dict, "__module__", "")).startswith("torch.")


def _unfit(found: Match) -> NameIndex:
    tensors, filled = found.target.tensors, set(found.target.ties.with_twins(found.pairs))
    return NameIndex(
        [
            *(name for name in found.spare if name not in found.beside),
            *(name for name in found.expected if name in tensors and name not in filled),
            *(name for name in found.pairs if nn.parameter.is_lazy(tensors[name])),
        ]
    )


def _split(hooked: Hooked) -> tuple[Match, Hooked]:
    found = hooked.found
    index = NameIndex([*found.expected, *found.pairs, *found.spare])
    inside = {name for prefix in hooked.roots for name in index.starting_with(prefix)}
    inside -= found.beside

    def part(is_inside: bool) -> Match:
        return replace(
            found,
            pairs={n: info for n, info in found.pairs.items() if (n in inside) is is_inside},
            spare={n: info for n, info in found.spare.items() if (n in inside) is is_inside},
            expected=[name for name in found.expected if (name in inside) is is_inside],
        )

    return part(False), replace(hooked, found=part(True))
