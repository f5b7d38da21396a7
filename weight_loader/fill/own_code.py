"""Runs a module's own loading code on placeholders, as `load_state_dict` would run it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..bits import same_bits
from ..catalog import NameIndex, TensorInfo, in_memory
from ..deferred import deferring
from ..delta import Delta
from ..dtypes import CASTABLE
from ..errors import MismatchError
from ..execute import Executor
from ..formats.module_state import EXTRA_STATE, is_extra_state
from ..plan.moves import Move, Moves, make_move
from ..plan.options import Options
from ..plan.selection import part_for
from .hooks import Hooked, children
from .misfits import are_integers, misfit, overflow, tie_error

TOUCHED = "The model's own loading code has run, and may have changed it."


@dataclass
class Filled:
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misfits: dict[str, str] = field(default_factory=dict)


def run_own_code(
    executor: Executor,
    hooked: Hooked,
    deltas: Mapping[str, Delta],
    options: Options,
    check: Callable[[Filled], None],
) -> Filled:
    """If `check` raises, no copy that the code asked for and did not read back is made."""
    found = hooked.found
    # Alone, since other ranks may hold other modules.
    options, moves = options.alone(), []
    for name, info in (found.pairs | found.spare).items():
        if info.dtype is not None or name in found.pairs:
            moves.append(_move(name, info, deltas.get(name), found.target.tensors, options))
    with ExitStack() as undo:
        loading = _Loading(hooked, options, undo)
        objects = dict(loading.extra_states())
        with deferring(executor, Moves.of(moves), options) as weights:
            outcome = loading.run(weights, objects)
            check(outcome)
        undo.pop_all()
    return outcome


def _move(
    name: str,
    info: TensorInfo,
    delta: Delta | None,
    tensors: Mapping[str, torch.Tensor],
    options: Options,
) -> Move:
    """As stored, except that a fused weight is rounded once, to the model's dtype."""
    is_fused = delta is not None and name in tensors and not tensors[name].is_meta
    dtype = tensors[name].dtype if is_fused and tensors[name].dtype in CASTABLE else None
    return make_move(name, info, part=part_for(info, options), delta=delta, dtype=dtype)


class _Loading:
    """torch's walk over the modules, with our checks just before each module's copies."""

    def __init__(self, hooked: Hooked, options: Options, undo: ExitStack) -> None:
        self._hooked, self._found, self._options, self._undo = hooked, hooked.found, options, undo
        self._target, self._ties = hooked.found.target, hooked.found.target.ties
        self._stored = hooked.found.pairs | hooked.found.spare
        files = hooked.found.catalog.files
        self._versions = {name: v for file in files for name, v in file.versions.items()}
        self._keys, self._errors = _IncompatibleKeys([], []), list[str]()
        self._name_of = {id(tensor): name for name, tensor in self._target.tensors.items()}
        self._absent: dict[str, str] = {}  # the model's name for each key that had no value
        self._misfits: dict[str, str] = {}
        self._tied: dict[str, tuple[str, torch.Tensor]] = {}

    @cached_property
    def _origins(self) -> dict[str, str]:
        """The checkpoint's prefix for each of the model's that `rename` has changed."""
        origins = {}
        for name, info in self._stored.items():
            ours, theirs = name.split("."), info.name.split(".")
            while name != info.name and ours and theirs and ours.pop() == theirs.pop():
                origins["".join(f"{key}." for key in ours)] = "".join(f"{key}." for key in theirs)
        return origins

    def _as_stored(self, prefix: str) -> str:
        start = prefix
        while start and start not in self._origins:
            start = start[: start.rfind(".", 0, -1) + 1]
        return self._origins.get(start, "") + prefix.removeprefix(start)

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        waiting = list(self._hooked.roots.items())
        for prefix, module in waiting:
            yield prefix, module
            waiting += [(p, child) for _, child, p in children(module, prefix, self._hooked.names)]

    def extra_states(self) -> Iterator[tuple[str, Any]]:
        """Those that are no tensors."""
        catalog = self._found.catalog
        builders = {n: build for file in catalog.files for n, build in file.extra_states.items()}

        def load(name: str) -> torch.Tensor:
            return Executor().load([make_move(name, catalog.tensors[name])], self._options)[name]

        for prefix, module in self._modules() if builders else ():
            name, build = prefix + EXTRA_STATE, builders.get(self._as_stored(prefix) + EXTRA_STATE)
            is_wanted = type(module).set_extra_state is not nn.Module.set_extra_state
            if build and is_wanted and name not in self._stored and self._found.covers(name):
                yield name, build(load)

    def run(self, weights: Mapping[str, torch.Tensor], objects: dict[str, Any]) -> Filled:
        index = NameIndex([*weights, *objects])
        inner = {name for outer in objects for name in index.starting_with(f"{outer}.")}

        def state(prefix: str) -> OrderedDict[str, Any]:
            names = sorted(index.starting_with(prefix), key=index.position.__getitem__)
            return OrderedDict(
                (n, objects[n] if n in objects else weights[n]) for n in names if n not in inner
            )

        with ExitStack() as hooks:
            for module in {id(module): module for _, module in self._modules()}.values():
                hooks.enter_context(module._register_load_state_dict_pre_hook(self._check, True))
            for prefix, module in self._hooked.roots.items():
                if self._hooked.is_overridden:
                    self._call_override(module, state(prefix))
                else:
                    self._load(module, state(prefix), prefix, prefix)
        self._tied.clear()  # a placeholder that is kept would be read
        if self._errors:
            raise MismatchError(
                f"{self._found.source} does not fit the model. {' '.join(self._errors)} {TOUCHED}"
            )
        unloadable = [name for name in self._found.spare if name not in weights]
        return self._outcome([*self._keys.unexpected_keys, *unloadable])

    def _metadata(self, prefix: str) -> dict[str, Any]:
        version = self._versions.get(self._as_stored(prefix)[:-1])
        return {} if version is None else {"version": version}

    def _call_override(self, model: nn.Module, state: Any) -> None:
        state._metadata = {prefix[:-1]: self._metadata(prefix) for prefix, _ in self._modules()}
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            self._errors.append(str(error))

    def _load(self, module: nn.Module, state: dict[str, Any], path: str, prefix: str) -> None:
        """`path` is `prefix` with the wrappers that hooks put into the keys on the way down."""
        arguments = self._metadata(prefix), True, *self._keys, self._errors
        module._load_from_state_dict(state, path, *arguments)
        index = NameIndex(state)
        selected = {key for key, _, _ in children(module, prefix, self._hooked.names)}
        for key, child, inner in children(module, prefix, None):
            keys = sorted(index.starting_with(f"{path}{key}."), key=index.position.__getitem__)
            if keys or key in selected:
                self._load(child, {key: state[key] for key in keys}, f"{path}{key}.", inner)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, self._keys)

    def _check(self, module: nn.Module, state: dict[str, Any], path: str, *_: Any) -> None:
        """The module's last hook. It sees the values as its own code has left them."""
        for leaf, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or leaf in module._non_persistent_buffers_set:
                continue
            key = path + leaf
            name = key if key in self._target.tensors else self._name_of.get(id(tensor), key)
            if key not in state:
                self._absent[key] = name
            elif isinstance(state[key], torch.Tensor) and not nn.parameter.is_lazy(tensor):
                state[key] = self._accept(name, tensor, state[key])

    def _accept(self, name: str, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """What torch is to copy. Given the tensor itself, it changes nothing."""
        if not tensor.dim() and values.shape == (1,):  # as torch 0.3 saved a scalar
            values = values[0]
        cause = misfit(tuple(values.shape), values.dtype, tensor)
        if not cause and are_integers(values.dtype, tensor.dtype):
            cause = overflow(values, tensor.dtype)
        if cause:
            self._misfits[name] = cause
            return tensor
        if name in self._ties:
            first, earlier = self._tied.setdefault(self._ties.of(name)[0], (name, values))
            both = (each.clone().to(tensor.dtype) for each in (earlier, values))
            if first != name and not same_bits(*both):
                raise tie_error(first, name, [self._found.source])
        if name not in self._target.tensors:
            return values
        if tensor.is_meta:
            self._allocate(name, tensor)
        if not self._target.is_distributed(name):
            return values
        for box, view in self._target.parts(name):
            view.detach().copy_(values if box is None else values[box])
        return self._target.tensors[name]

    def _allocate(self, name: str, old: torch.Tensor) -> None:
        target, options, names = self._target, self._options, self._ties.of(name)
        info = self._stored.get(name) or in_memory(name, old)
        dtype, device = options.dtype_for(info, old.dtype), options.device or target.home(name)
        target.assign(names, old)  # a hook may have put another in its place
        views = [view for _, view in target.parts(name)]
        target.materialise(names, [torch.empty(v.shape, dtype=dtype, device=device) for v in views])
        self._undo.callback(target.assign, names, old)

    def _outcome(self, unexpected: list[str]) -> Filled:
        found, tensors = self._found, self._target.tensors
        unfilled = {*self._absent.values(), *self._misfits}
        filled = [n for n in found.expected if n in tensors and n not in unfilled]
        loaded = self._ties.with_twins(n for n in filled if not self._stays_on_meta(n))
        excused, expected = {*loaded, *self._ties.with_twins(self._misfits)}, set(found.expected)
        missing = [
            name
            for key in self._keys.missing_keys
            if (name := self._absent.get(key, key)) not in excused
            if (name in expected if name in tensors else found.covers(name))
            if name in tensors or not is_extra_state(name)
        ]
        stale = found.spare.keys() - found.unexpected
        unexpected = [name for name in dict.fromkeys(unexpected) if name not in stale]
        return Filled(loaded, missing, unexpected, self._misfits)

    def _stays_on_meta(self, name: str) -> bool:
        """Code that makes its own copies may make one into a tensor that has no memory."""
        return self._target.views[name].is_meta and self._target.is_current(name)
