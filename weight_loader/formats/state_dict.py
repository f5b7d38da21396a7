"""Finds the tensors in what torch.save pickled, and names each by the path that leads to it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..catalog import File
from ..errors import CheckpointError, quote
from .checks import (
    MOST_DIMENSIONS,
    MOST_HEADER_BYTES,
    MOST_NESTING,
    MOST_TENSORS,
    are_sizes,
    corrupt,
    over_limit,
)
from .pickles import MOST_INSTRUCTIONS, Global, Object, Persistent

# Where training scripts put the state dict, best first.
WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
BARE_NAME = "tensor"

_CONTAINERS = (Object, Persistent, list, tuple)
_MOST_FIELDS = 64  # of a DTensor or its spec, keys and values
_ORDERED_DICT = "collections.OrderedDict"


class _Edge(NamedTuple):
    key: str | None  # None adds nothing to the name
    node: Any
    beside: bool = False  # of the model, not part of it


@dataclass(frozen=True)
class NamedTensors:
    tensors: dict[str, Any]  # the pickle's description of each
    beside: frozenset[str]
    wrapper: tuple[str, ...] = ()  # the keys that lead to the state dict, which the names omit


def is_storage(node: Any) -> bool:
    return type(node) is Persistent and type(node.key) is tuple and node.key[:1] == ("storage",)


def is_tensor(node: Any) -> bool:
    """Whether it stands for a tensor of any kind, even one that we cannot load."""
    if type(node) is not Object:
        return is_storage(node)
    maker = node.made_by
    if maker.startswith("torch.") and "._rebuild_" in maker[:200]:
        return True
    return any(map(is_storage, node.arguments[:16]))


def find_tensors(file: File, root: Any) -> NamedTensors:
    if is_tensor(root):
        return NamedTensors({BARE_NAME: root}, frozenset())
    paths = list(_Graph(file, root).paths())
    return name_tensors(file, paths, find_wrapper([path for path, _, _ in paths]))


def name_tensors(
    file: File, paths: list[tuple[tuple[str, ...], Any, bool]], wrapper: tuple[str, ...]
) -> NamedTensors:
    """Takes the keys that lead to each tensor, the tensor, and whether it is beside the model."""
    # A tensor beside the state dict may have the name of one inside it. Then all keep their paths.
    for depth in dict.fromkeys((len(wrapper), 0)):
        tensors: dict[str, Any] = {}
        beside = set()
        for path, node, is_beside in paths:
            inside = path[:depth] == wrapper[:depth]
            name = ".".join(path[depth:] if inside else path) if path else BARE_NAME
            if tensors.setdefault(name, node) is not node:
                break
            if is_beside or not inside:
                beside.add(name)
        else:
            return NamedTensors(tensors, frozenset(beside), wrapper[:depth])
    raise CheckpointError(
        f"{file.name} has two tensors that would both be named {quote(name)}. Save it again with "
        "distinct keys."
    )


def find_wrapper(paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    """The keys that lead to the state dict."""
    keys: tuple[str, ...] = ()
    while True:
        depth = len(keys)
        paths = [path for path in paths if len(path) > depth + 1 and path[:depth] == keys]
        present = {path[depth] for path in paths}
        key = next((key for key in WRAPPERS if key in present), None)
        # Inside a wrapper, "model" beside other things is a submodule's name.
        if key is None or (keys and key not in WRAPPERS[:2]):
            return keys
        keys += (key,)


class _Graph:
    """The containers that lead to a tensor. A pickle can share them, and join them in cycles."""

    def __init__(self, file: File, root: Any) -> None:
        self._file, self._root = file, root
        self._steps = 0
        self._edges: dict[int, list[_Edge]] = {}
        self._tensors: set[int] = set()
        self._modules: set[int] = set()  # their __dict__s
        parents = defaultdict(list)
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if id(node) in self._edges:
                continue
            if is_tensor(node):
                self._tensors.add(id(node))
                edges = _attributes(node)
            else:
                edges = self._children(node)
            self._spend(len(edges))
            self._edges[id(node)] = edges = [e for e in edges if type(e.node) in _CONTAINERS]
            for edge in edges:
                parents[id(edge.node)].append(id(node))
                waiting.append(edge.node)

        self._leading = set(self._tensors)
        rising = list(self._tensors)
        while rising:
            new = set(parents.pop(rising.pop(), ())) - self._leading
            self._leading |= new
            rising += new

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_INSTRUCTIONS:
            raise self._over(f"{MOST_INSTRUCTIONS:,} values")

    def _over(self, limit: str) -> CheckpointError:
        return over_limit(self._file, "its pickle", limit)

    def _children(self, node: Any) -> list[_Edge]:
        if type(node) in (list, tuple):
            self._spend(len(node))
            return [_Edge(str(n), item) for n, item in enumerate(node) if type(item) in _CONTAINERS]
        if type(node) is not Object:
            return []
        pairs = self._pairs(node)
        edges = [_Edge(_key(key, n), value) for n, (key, value) in enumerate(pairs)]
        if node.maker is None and {"_parameters", "_modules"} <= {edge.key for edge in edges}:
            self._modules.add(id(node))
            return self._module(edges)
        edges += [
            _Edge(f"key{n}", key, True) for n, (key, _) in enumerate(pairs) if type(key) is not str
        ]
        # With __slots__, the state is a pair of dicts.
        is_pair = type(node.state) is tuple and [type(part) for part in node.state[1:3]] == [Object]
        held = [node.items, *(node.state if is_pair else [node.state])]
        if node.made_by != _ORDERED_DICT:
            held.append(node.arguments)
        return edges + [_Edge(None, part) for part in held if part]

    def _pairs(self, node: Any) -> list[tuple[Any, Any]]:
        if type(node) is not Object:
            return []
        pairs = node.pairs()
        # Python 2 gave an OrderedDict its items as an argument.
        if node.made_by == _ORDERED_DICT and node.arguments:
            given = node.arguments[0]
            if type(given) not in (list, tuple) or not all(
                type(pair) in (list, tuple) and len(pair) == 2 for pair in given
            ):
                raise corrupt(self._file, "its pickle makes an OrderedDict of something else")
            pairs = [*map(tuple, given), *pairs]
        self._spend(len(pairs))
        return pairs

    def _module(self, attributes: list[_Edge]) -> list[_Edge]:
        """A whole torch.nn.Module was saved. Its tensors get the names that state_dict() gives."""
        values = {edge.key: edge.node for edge in attributes}
        transient = values.get("_non_persistent_buffers_set")
        if type(transient) is Object and transient.arguments:
            transient = transient.arguments[0]
        transient = transient if type(transient) is list else []
        self._spend(len(transient))
        skipped = {name for name in transient if type(name) is str}
        edges = []
        for group in ("_parameters", "_buffers", "_modules"):
            for number, (key, value) in enumerate(self._pairs(values.pop(group, None))):
                name = _key(key, number)
                edges.append(_Edge(name, value, name in skipped))
        return edges + [_Edge(key, value, True) for key, value in values.items()]

    def _is_inert(self, node: Any) -> bool:
        is_object = type(node) is Object and node.maker is not None and not node.entries
        return is_object and id(node) not in self._tensors and id(node.state) not in self._modules

    def paths(self) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
        """Each tensor with its keys, once for each way to it that does not go round a cycle."""
        entered: set[int] = set()
        count = length = 0
        waiting: list[tuple[Any, tuple[str, ...], tuple[int, ...], bool]]
        waiting = [(self._root, (), (), False)] if id(self._root) in self._leading else []
        while waiting:
            node, path, trail, beside = waiting.pop()
            # A model may hold one tensor or layer twice. A web of other objects is listed once.
            if id(node) in trail or (id(node) in entered and (beside or self._is_inert(node))):
                continue
            entered.add(id(node))
            if id(node) in self._tensors:
                count, length = count + 1, length + sum(map(len, path))
                if count > MOST_TENSORS or length > MOST_HEADER_BYTES:
                    raise self._over(f"{MOST_TENSORS:,} tensors, or 100 MB of their names")
                yield path, node, beside
            if edges := self._edges[id(node)]:
                if len(trail) >= 2 * MOST_NESTING or len(path) >= MOST_NESTING:
                    raise self._over(f"{MOST_NESTING} levels of nesting")
                self._spend(len(edges) * (1 + len(trail) // 4))
                trail += (id(node),)
                waiting += [
                    (child, path if key is None else (*path, key), trail, beside or aside)
                    for key, child, aside in reversed(edges)
                    if id(child) in self._leading
                ]


def _attributes(tensor: Any) -> list[_Edge]:
    """A tensor can have attributes, and they can be tensors."""
    has_state = ("torch._tensor._rebuild_from_type", "torch._utils._rebuild_parameter_with_state")
    if type(tensor) is Object and tensor.made_by.startswith(has_state):
        if whole_dtensor(tensor) is not None:
            return []
        return [_Edge(None, state) for state in tensor.arguments[3:4]]
    return []


def whole_dtensor(node: Object) -> Object | None:
    """The local tensor of a saved DTensor, if that is all of it."""
    if not wrapper_class(node).endswith(".DTensor") or len(node.arguments[2]) < 3:
        return None
    state = node.arguments[3]
    state = state[-1] if type(state) is tuple and state else state  # its __dict__, then its slots
    local, spec = _field(state, "_local_tensor"), _field(state, "_spec")
    placements = _field(spec.state, "placements") if type(spec) is Object else None
    if type(local) is not Object or type(placements) is not tuple or len(local.arguments) < 3:
        return None
    # Under Partial, the local tensor has the whole shape, but is one term of a sum.
    kinds = [one.made_by if type(one) is Object else "" for one in placements[:MOST_DIMENSIONS]]
    shapes = local.arguments[2], node.arguments[2][2]
    is_whole = all(map(are_sizes, shapes)) and shapes[0] == shapes[1]
    return local if is_whole and all(k.endswith(("Shard", "Replicate")) for k in kinds) else None


def wrapper_class(node: Object) -> str:
    """The class of a tensor that keeps its values in other tensors, if the node is one."""
    match node.arguments:
        case (Global("torch._utils._rebuild_wrapper_subclass"), Global(name), tuple(), _):
            return name
    return ""


def _field(state: Any, name: str) -> Any:
    entries = state.entries[:_MOST_FIELDS] if type(state) is Object else []
    pairs = zip(entries[::2], entries[1::2], strict=True)
    return next((value for key, value in pairs if type(key) is str and key == name), None)


def _key(key: Any, position: int) -> str:
    if type(key) is str:
        return key
    is_plain = type(key) in (bool, float) or (type(key) is int and abs(key) < 2**64)
    return str(key) if is_plain or key is None else f"value{position}"
