"""Binds one adapter to a base: checks every name, shape and dtype, and gives a delta a tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec

import torch

from ..box import Shape
from ..delta import Delta
from ..dtypes import CASTABLE, dtype_name
from ..errors import LEFT_EMPTY, AdapterError, format_names, quote, suggest
from ..target import Target
from ..target.names import locate, unwrapped
from ..target.transformers import Conversion, Rules
from .adapter import Adapter, Difference, Factors, Replacement, TokenRows
from .base import MODEL, Base, Slot, of_model
from .config import is_task_head
from .diffusers import conversions
from .keys import VOCABULARY, check_rank
from .orientation import AdaptedWeight, transposed
from .restacking import carry

_PACKED_WEIGHTS = ("qweight", "weight_packed", "W_q", "_packed_params")


@dataclass(frozen=True)
class Bound:
    """An adapter at strength 1, by the base's names."""

    name: str
    order: tuple[int, str]
    deltas: dict[str, Delta]
    shapes: dict[str, Shape]  # of the whole results
    copies: frozenset[str]  # replaced by a saved copy of the base, not by trained values
    transposed: frozenset[str]  # taken to lie [in, out]


class _NamesDiffer(AdapterError):
    """The adapter names a tensor that the base lacks."""


def bind(adapter: Adapter, base: Base) -> Bound:
    """Tries the base's own names, and then those that transformers has for the same weights."""
    try:
        return _bind_with_others(adapter, base)
    except _NamesDiffer as error:
        raise AdapterError(str(error)) from None


def _bind_with_others(adapter: Adapter, base: Base) -> Bound:
    errors = []
    for attempt in _attempts(adapter, base):
        try:
            return attempt()
        except AdapterError as error:
            errors.append(error)
    # The true cause is the first that goes beyond the names.
    raise next((error for error in errors if not isinstance(error, _NamesDiffer)), errors[0])


def _attempts(adapter: Adapter, base: Base) -> Iterator[Callable[[], Bound]]:
    yield partial(_bind, adapter, base)
    if base.model is not None:
        rules, shapes = Rules(base.model), base.shapes
        yield partial(_bind, adapter, renamed := replace(base, rename=rules.renamed))
        if (parts := rules.unstacked(shapes)) != shapes:
            slots = {
                key: base.slots[key] if shapes.get(key) == shape else Slot(shape, torch.float32)
                for key, shape in parts.items()
            }
            conversion = rules.convert(parts, shapes, rename=False)
            yield partial(_carried, adapter, replace(renamed, slots=slots), conversion, base, True)
    elif base.sketch is not None and (model := base.sketch()) is not None:
        loaded = replace(of_model(Target(model)), name=base.name, may_grow=base.may_grow)
        conversion = Rules(model).convert(base.shapes, loaded.slots)
        yield partial(_carried, adapter, loaded, conversion, base, False)
    elif base.diffusers:
        yield from conversions(adapter, base.diffusers, partial(_bind, base=base))


def _carried(
    adapter: Adapter, other: Base, conversion: Conversion, base: Base, to_model: bool
) -> Bound:
    """Binds to `other`, which has the base's weights under other names."""
    bound = _bind(adapter, other) if to_model else _bind_with_others(adapter, other)
    before, after = other.shapes, base.shapes
    deltas, renamed = carry(bound.deltas, conversion, (before, after), to_model)
    for name, made in conversion.items():
        wanted = (after if to_model else before).get(name)
        if made.shape != wanted and deltas.keys() & {name, *made.keys}:
            raise AdapterError(
                f"{quote(made.keys[0])} in {base.name} does not have the shape that its "
                "config gives it. Check that config.json belongs to these weights."
            )
    for name, delta in deltas.items():
        is_whole = delta.base is not None and delta.base.dtype is base.slots[name].dtype
        if base.slots[name].dtype not in CASTABLE and not (is_whole and delta.up is None):
            raise _quantised(adapter, base, name, dtype_name(base.slots[name].dtype))
    return replace(
        bound,
        deltas=deltas,
        shapes={n: bound.shapes[renamed[n]] if n in renamed else after[n] for n in deltas},
        copies=frozenset(new for new, old in renamed.items() if old in bound.copies),
        transposed=frozenset(new for new, old in renamed.items() if old in bound.transposed),
    )


def _quantised(adapter: Adapter, base: Base, name: str, kind: str) -> AdapterError:
    return AdapterError(
        f"{adapter._name} cannot be fused into {quote(name)} in {base.name}, which is quantised "
        f"({kind}). Fuse it into the unquantised model, then quantise that."
    )


def _bind(adapter: Adapter, base: Base) -> Bound:
    binder, held = _Binder(adapter, base), adapter._contents
    # What goes into a tied tensor in place comes first, so that a name's own copy overrides it.
    for replacement in sorted(held.replacements, key=lambda found: not found.in_place):
        binder.add_replacement(replacement)
    binder.check_trained_copies()
    targets = [binder.find_target(factors) for factors in held.factors]
    ways = transposed(targets, base.slots, adapter._name)
    for target, way in zip(targets, ways, strict=True):
        binder.add_factors(target, way)
    for difference in held.differences:
        binder.add_difference(difference)
    for rows in held.token_rows:
        binder.add_rows(rows)
    copies = frozenset(binder.copies)
    turned = frozenset(target.name for target, way in zip(targets, ways, strict=True) if way)
    return Bound(adapter._name, adapter._order, binder.deltas, binder.shapes, copies, turned)


class _Binder:
    def __init__(self, adapter: Adapter, base: Base) -> None:
        self.deltas: dict[str, Delta] = {}
        self.shapes: dict[str, Shape] = {}
        self.copies: set[str] = set()
        self._adapter, self._base = adapter, base
        # Each of the base's modules, with the names of its own tensors by their last component.
        self._leaves: dict[str, dict[str, str]] = defaultdict(dict)
        for name in base.slots:
            module, _, leaf = name.rpartition(".")
            self._leaves[module][leaf] = name
        self._modules = self._locate_modules()

    def _locate_modules(self) -> dict[str, str]:
        adapter, base, is_flat = (
            self._adapter,
            self._base,
            self._adapter._contents.dialect == "kohya",
        )
        wanted = {module: self._renamed(module) for module in adapter.targets}
        located = locate(set(wanted.values()), self._leaves, base.prefix, is_flat)
        for module, choices in sorted(located.ambiguous.items()):
            raise self._misfit(module, f"could be any of {format_names(choices)}")
        if not (
            missing := [module for module, name in wanted.items() if name not in located.found]
        ):
            return {module: located.found[name] for module, name in wanted.items()}
        config = next((factors.config for factors in adapter._contents.factors), None)
        if config and all(map(is_task_head, missing)):
            raise _NamesDiffer(
                f"{adapter._name} is a classifier's adapter (task_type {config.task}) with a "
                f"trained {quote(missing[0])}, a head that {base.name} lacks. Use from_pretrained"
                f"(..., model_class={config.auto_class}), or load_into such a model."
            )
        share = "None" if not located.found else f"Only {len(located.found):,}"
        raise _NamesDiffer(
            f"{adapter._name} does not fit {base.name}, which has no module "
            f"{format_names(missing, 4)}. {share} of the adapter's {len(wanted):,} modules match. "
            f"{suggest(missing[0], self._leaves)}{self._other_names()} {self._origin()}"
        )

    def _renamed(self, module: str) -> str:
        name = self._base.rename(unwrapped(module)) if self._base.rename else module
        return module if module in self._leaves and name not in self._leaves else name

    def _other_names(self) -> str:
        library = "diffusers" if self._base.diffusers else "transformers"
        if not (self._base.sketch or self._base.diffusers) or find_spec(library):
            return ""
        return f" If {library} has other names for these tensors, install it."

    def _origin(self) -> str:
        configs = [factors.config for factors in self._adapter._contents.factors[:1]]
        if configs and configs[0] is not None and configs[0].base_model:
            return f"The adapter was trained on {quote(configs[0].base_model)}."
        return "Use the model that the adapter was trained on."

    def _misfit(self, module: str, cause: str) -> AdapterError:
        return AdapterError(
            f"{quote(module)} in {self._adapter._name} does not fit {self._base.name}: it {cause}. "
            + self._origin()
        )

    def _tensor(self, module: str, *leaves: str) -> str:
        own = self._leaves[self._modules[module]]
        if found := next((own[leaf] for leaf in leaves if leaf in own), None):
            return found
        if packed := next((leaf for leaf in _PACKED_WEIGHTS if leaf in own), None):
            raise _quantised(self._adapter, self._base, self._modules[module], f"it has a {packed}")
        error = self._misfit(module, f"changes a {quote(leaves[0])} that the module does not have")
        raise _NamesDiffer(f"{error}{self._other_names()}")

    def _float_shape(self, name: str) -> Shape | None:
        slot = self._base.slots[name]
        if slot.dtype not in CASTABLE:
            raise _quantised(self._adapter, self._base, name, dtype_name(slot.dtype))
        if slot.shape == (0,):
            raise AdapterError(f"{quote(name)} in {self._base.name} {LEFT_EMPTY}.")
        return self.shapes.get(name, slot.shape)

    def add_replacement(self, found: Replacement) -> None:
        name, shape = self._tensor(found.module, found.leaf), tuple(found.values.shape)
        slot = self._base.slots[name]
        if found.values.dtype in CASTABLE:
            self._float_shape(name)
        elif found.values.dtype is not slot.dtype:
            kinds = f"{dtype_name(found.values.dtype)}, not {dtype_name(slot.dtype)}"
            raise self._misfit(found.module, f"brings a {found.leaf} that is {kinds}")
        if slot.shape is not None and slot.shape != shape:
            resized = (
                bool(shape) and shape[1:] == slot.shape[1:] and VOCABULARY.search(found.module)
            )
            if not (resized and self._base.may_grow):
                cause = f"brings a {found.leaf} of shape {list(shape)} for {list(slot.shape)}"
                if resized:
                    cause += "; resize the model's vocabulary first"
                    cause += " (for a swapper, before you make it)"
                elif shape and shape[1:] == slot.shape[1:] and is_task_head(found.module):
                    cause += f"; build the model from a config with num_labels={shape[0]}"
                raise self._misfit(found.module, cause)
        for twin in self._base.ties.of(name) if found.in_place else [name]:
            self.deltas[twin], self.shapes[twin] = Delta(base=found.values), shape
            is_copy = found.in_place and found.leaf == "weight"
            (self.copies.add if is_copy else self.copies.discard)(twin)

    def check_trained_copies(self) -> None:
        """Without its copy of a module that was trained, an adapter would use the base's own."""
        held = self._adapter._contents
        config = held.factors[0].config if held.factors and held.dialect == "peft" else None
        if config is None or config.ties_adapters:
            return
        for saved in config.trained_copies:
            names = [name for name in self._base.slots if f".{saved}." in f".{name}"]
            if names and self.deltas.keys().isdisjoint(self._base.ties.with_twins(names)):
                raise AdapterError(
                    f"modules_to_save in {config.file} names {quote(saved)}, but the adapter has "
                    f"no {quote(names[0])}. Save it again whole, or remove that name."
                )

    def find_target(self, factors: Factors) -> AdaptedWeight:
        module, ends = factors.module, factors.config.target_parameters if factors.config else ()
        own = self._leaves[self._modules[module]]
        leaves = [leaf for leaf in own for end in ends if f".{module}.{leaf}".endswith(f".{end}")]
        if leaves:
            leaf = self._parameter(factors, list(dict.fromkeys(leaves)))
            name, label = own[leaf], f"{module}.{leaf}"
        else:
            name, label = self._tensor(module, "weight", "in_proj_weight"), module
        slot = replace(self._base.slots[name], shape=self._float_shape(name))
        if leaves and slot.shape is None:
            raise self._misfit(label, "needs the whole tensor's shape, so pass base=")
        return AdaptedWeight(factors, name, slot, label)

    def _parameter(self, factors: Factors, leaves: list[str]) -> str:
        """PEFT does not save which of a module's parameters a pair of factors belongs to."""
        own = self._leaves[self._modules[factors.module]]
        sides = sorted((factors.down.shape[1], len(factors.up)))
        shapes = {leaf: self._base.slots[own[leaf]].shape or () for leaf in leaves}
        fitting = [leaf for leaf in leaves if sorted(shapes[leaf][-2:]) == sides]
        if len(fitting) < 2:
            return (fitting or leaves)[0]
        if self._base.slots[own[leaves[0]]].module is None or factors.depth >= len(leaves):
            cause = f"could be any of {format_names(fitting)}, and only the Module can tell which"
            raise self._misfit(factors.module, cause)
        return leaves[-1 - factors.depth]

    def add_factors(self, target: AdaptedWeight, is_transposed: bool) -> None:
        factors, name, shape = target.factors, target.name, target.slot.shape
        result = (len(factors.up), *factors.down.shape[1:])
        result = result[::-1] if is_transposed else result
        experts = shape[0] if shape and target.is_stack else 1
        if shape is not None and not _same_matrix(result, shape[1:] if target.is_stack else shape):
            cause = f"has factors for a weight of shape {list(result)}, not {list(shape)}"
            if self._base.name == MODEL and target.slot.module is None:
                cause += " (if that view is a rank's part, pass slices=)"
            raise self._misfit(target.label, cause)
        check_rank(self._adapter._name, factors, target.label, experts)
        scale = factors.scale(target.label)
        down, up = factors.down.flatten(1), factors.up.flatten(1)
        if target.is_stack:
            down = down.unflatten(0, (experts, -1))
            up = up.unflatten(1, (-1, experts)).permute(2, 0, 1)
        if is_transposed:
            up, down = down.mT, up.mT
        delta = replace(Delta.of(up, down, scale), magnitude=factors.magnitude)
        self._put(target.label, name, replace(delta, magnitude_axis=int(is_transposed)))
        self.shapes[name] = shape or result
        if factors.bias is not None:
            if not self._leaves[self._modules[factors.module]].keys() & {"bias", "in_proj_bias"}:
                raise AdapterError(
                    f"{self._adapter._name} was trained with lora_bias, but {quote(factors.module)}"
                    f" in {self._base.name} has no bias to fuse it into. Give the layer a bias of "
                    "zeros first, or run the adapter unmerged with PEFT."
                )
            name = self._tensor(factors.module, "bias", "in_proj_bias")
            if self._float_shape(name) not in (None, factors.bias.shape):
                raise self._misfit(factors.module, "has a bias of another length")
            self._put(
                factors.module, name, Delta.of(up.new_ones((1, 1)), factors.bias[None], scale)
            )
            self.shapes[name] = tuple(factors.bias.shape)

    def add_difference(self, found: Difference) -> None:
        name, values = self._tensor(found.module, found.leaf), found.values
        if (shape := self._float_shape(name)) not in (None, values.shape) or not values.dim():
            cause = f"adds values of shape {list(values.shape)} to a {found.leaf} of {shape}"
            raise self._misfit(found.module, cause)
        # As a product with the identity, it scales, mixes and slices as any other delta.
        matrix = values.flatten(1) if values.dim() > 1 else values[None]
        identity = torch.eye(min(matrix.shape), dtype=matrix.dtype, device=matrix.device)
        is_wide = len(identity) == len(matrix)
        self._put(
            found.module,
            name,
            Delta.of(identity, matrix) if is_wide else Delta.of(matrix, identity),
        )
        self.shapes[name] = tuple(values.shape)

    def _put(self, module: str, name: str, delta: Delta) -> None:
        earlier = self.deltas.get(name, Delta())
        if earlier.terms:
            raise self._misfit(module, f"is the second of its modules to change {quote(name)}")
        self.deltas[name] = replace(delta, base=earlier.base)

    def add_rows(self, rows: TokenRows) -> None:
        name = self._tensor(rows.module, "weight")
        if (shape := self._float_shape(name)) is None:
            raise self._misfit(rows.module, "needs the whole tensor's shape, so pass base=")
        last = int(rows.indices.max()) if len(rows.indices) else 0
        if rows.values.shape[1:] != shape[1:] or last >= shape[0]:
            cause = f"sets rows of {rows.values.shape[1]} values up to row {last}, in {list(shape)}"
            raise self._misfit(rows.module, cause)
        # PEFT shows the new rows to the tied layers too, unless they have rows of their own.
        for twin in self._base.ties.of(name):
            earlier = self.deltas.get(twin, Delta())
            if earlier.magnitude is not None:
                raise AdapterError(
                    f"{self._adapter._name} gives {quote(twin)} both trained token rows and a "
                    "DoRA, which cannot be fused together. Run it with PEFT."
                )
            if twin == name or earlier.rows is None:
                self.deltas[twin] = replace(earlier, rows=(rows.indices, rows.values))
                self.shapes.setdefault(twin, shape)


def _same_matrix(result: Shape, shape: Shape) -> bool:
    """Trailing ones do not count: a 1x1 convolution and a Linear take each other's factors."""
    common = min(len(result), len(shape))
    rest = math.prod(result[common:]) * math.prod(shape[common:])
    return common >= 2 and result[:common] == shape[:common] and rest == 1
