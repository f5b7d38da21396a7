"""Which way round a weight lies: [out, in] as in Linear, or [in, out] as in GPT-2's Conv1D.

PEFT goes by each module's type. The fan_in_fan_out that it saves is that of the last module that it
wrapped, so it holds for all of them only if they are of one kind. A square weight hides a mistake.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from ..errors import AdapterError, quote
from .adapter import Factors
from .base import Slot

_CONV1D_NAMES = ("c_attn", "q_attn", "c_proj", "c_fc")
# Earlier versions may have taken every stack of experts for [experts, in, out].
_SETTLED_PEFT = (0, 20)


@dataclass(frozen=True)
class AdaptedWeight:
    """A pair of factors, and the tensor that they change."""

    factors: Factors
    name: str  # of the base's tensor
    slot: Slot
    label: str  # the name that the config's patterns see

    @property
    def is_stack(self) -> bool:
        return self.factors.down.dim() == 2 and self.label != self.factors.module and self.dims == 3

    @property
    def dims(self) -> int:
        return self.factors.down.dim() if self.slot.shape is None else len(self.slot.shape)

    @property
    def flag(self) -> bool:
        return self.factors.config is not None and self.factors.config.fan_in_fan_out

    @property
    def has_conv1d_name(self) -> bool:
        return self.factors.module.rpartition(".")[2] in _CONV1D_NAMES


def transposed(
    targets: Sequence[AdaptedWeight], slots: Mapping[str, Slot], file: str
) -> list[bool]:
    """For each target, whether its weight is [in, out]."""
    known = [_certain(target, slots) for target in targets]
    pairs = list(zip(targets, known, strict=True))
    stacks = {way for target, way in pairs if target.is_stack and way is not None}
    matrices = [(t, way) for t, way in pairs if t.dims == 2 and not t.factors.is_embedding]
    flag_holds = all(way in (None, target.flag) for target, way in matrices) and (
        len({target.has_conv1d_name for target, _ in matrices}) < 2
        or all(way is not None for target, way in matrices if target.has_conv1d_name)
    )

    def settle(target: AdaptedWeight) -> bool:
        config, module = target.factors.config, target.slot.module
        if not target.is_stack and (flag_holds or config is None):
            return target.flag
        if target.is_stack and len(stacks) == 1:
            return next(iter(stacks))
        is_recent = config is not None and (config.version or _SETTLED_PEFT) >= _SETTLED_PEFT
        if target.is_stack and module is not None and is_recent:
            return bool(getattr(module, "is_transposed", False))
        remedy = "Use from_pretrained, or give load_into or LoraSwapper the Module."
        raise AdapterError(
            f"{quote(target.label)} in {file} could apply to {quote(target.name)} either way "
            "round: the shapes do not tell, and fan_in_fan_out does not hold for every module. "
            + (remedy if module is None else "Merge it with the PEFT that trained it.")
        )

    return [settle(target) if way is None else way for target, way in pairs]


def lies_transposed(module: nn.Module | None) -> bool | None:
    """Whether its weight is [in, out], if its type tells."""
    if isinstance(module, nn.Linear | nn.MultiheadAttention):
        return False
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) or None


def _certain(target: AdaptedWeight, slots: Mapping[str, Slot]) -> bool | None:
    factors, shape, module = target.factors, target.slot.shape, target.slot.module
    if factors.is_embedding:
        return True
    if not target.is_stack:
        if target.dims != 2 or target.label != factors.module:
            return False
        if (way := lies_transposed(module)) is not None:
            return way
        if factors.module.rpartition(".")[2] == "lm_head":
            return False
    if shape is None:
        return None
    if shape[-1] != shape[-2]:
        # Elsewhere, factors that fit only when turned belong to another model.
        may_turn = target.is_stack or target.flag or target.has_conv1d_name
        return may_turn and shape[-2:] == (factors.down.shape[1], len(factors.up))
    return _as_its_neighbours(target.name, slots) if target.has_conv1d_name else None


def _as_its_neighbours(name: str, slots: Mapping[str, Slot]) -> bool | None:
    """In a block like GPT-2's, the bias of an oblong neighbour shows which side is the output."""
    block = "".join(f"{component}." for component in name.split(".")[:-2])
    for neighbour in _CONV1D_NAMES:
        weight, bias = (slots.get(f"{block}{neighbour}.{leaf}") for leaf in ("weight", "bias"))
        if weight and bias and weight.shape and len(set(weight.shape)) == 2:
            return bias.shape == weight.shape[1:]
    return None
