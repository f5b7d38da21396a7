"""What a pickled state dict holds besides tensors: its modules' versions and their extra state."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ..catalog import ExtraState, File
from ..errors import CheckpointError, quote
from .checks import MOST_NESTING
from .pickles import Global, Object
from .state_dict import NamedTensors, is_tensor

EXTRA_STATE = "_extra_state"

_DICTS = {"": dict, "collections.OrderedDict": OrderedDict}


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == EXTRA_STATE


def read(
    file: File, root: Any, found: NamedTensors
) -> tuple[dict[str, int], dict[str, ExtraState]]:
    """The versions by each module's name, and the extra state that is no tensor."""
    for key in found.wrapper:
        root = _items(root).get(key)
    metadata = _items(root.state).get("_metadata") if type(root) is Object else None
    versions = {
        module: version
        for module, fields in _items(metadata).items()
        if type(fields) is Object and fields.entries[:1] == ["version"]
        if type(version := fields.entries[1]) is int
    }
    nodes = {n: node for n, node in _items(root).items() if n.endswith(EXTRA_STATE)}
    names = {id(node): name for name, node in found.tensors.items()} if nodes else {}
    return versions, {
        name: partial(_build, f"{quote(name)} in {file.name}", node, names)
        for name, node in nodes.items()
        if is_extra_state(name) and not is_tensor(node)
    }


def _items(node: Any) -> dict[str, Any]:
    pairs = node.pairs() if type(node) is Object else ()
    return {key: value for key, value in pairs if type(key) is str}


def _build(
    where: str, root: Any, names: Mapping[int, str], load: Callable[[str], torch.Tensor]
) -> Any:
    """Plain values, containers and tensors. No class that the pickle names is called."""
    built: dict[int, Any] = {}

    def value(node: Any, depth: int) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if id(node) not in built:
            built[id(node)] = load(names[id(node)]) if id(node) in names else make(node, depth + 1)
        return built[id(node)]

    def make(node: Any, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise CheckpointError(f"{where} is over the limit of {MOST_NESTING} levels of nesting.")
        match node:
            case list() | tuple():
                return type(node)(value(item, depth) for item in node)
            case Global(name) if isinstance(vars(torch).get(name[6:]), torch.dtype):
                return vars(torch)[name[6:]]
            case Object(Global("_codecs.encode"), (str(text), "latin1")):
                return text.encode("latin1", "replace")
            case Object(Global("torch.Size"), (tuple(sizes),)) if {*map(type, sizes)} <= {int}:
                return torch.Size(sizes)
            case Object(arguments=(), state=None) if node.made_by in _DICTS:
                if {*map(type, node.entries[::2])} <= {str, int, bool, float, type(None)}:
                    return _DICTS[node.made_by]((k, value(v, depth)) for k, v in node.pairs())
        kind = quote(getattr(node, "made_by", "") or getattr(node, "name", "value"))
        raise CheckpointError(
            f"{where} holds a {kind}, which is never built from a pickle. If you trust the file, "
            "read it with torch.load, and open that dict."
        )

    return value(root, 0)
