"""A new checkpoint's weights, in the encodings of the model that they go into."""

from dataclasses import replace

import torch

from ..catalog import TensorInfo
from ..dtypes import dtype_name
from ..encoding import E4M3, TARGETS, WHOLE, Encoded, Encoding, Recoded, Role
from ..errors import MismatchError, quote
from ..execute import Executor
from ..plan.moves import make_move
from ..plan.options import parse_options

UNCHANGED = "The model is as it was."

_BLOCKS = {encoding.block for encoding in TARGETS.values()}


def quantised_like(floats: TensorInfo, weight: Encoded) -> dict[Role, TensorInfo]:
    """The codes and scales that a model would hold of these floats. They are made as it reads."""
    encoding, where = weight.encoding, f"{quote(floats.name)} in {floats.file}"
    is_plain = weight.components.keys() == {"codes", "scales"} and not weight.turned
    is_fp8 = encoding.element == E4M3 and encoding.block in _BLOCKS and not encoding.powers_of_two
    if not (is_plain and is_fp8) or weight.arrange:
        assert floats.dtype is not None
        raise MismatchError(
            f"{where} is {dtype_name(floats.dtype)}, but the model holds it as {encoding.name}. "
            f"{UNCHANGED} An update quantises only to FP8 by channel or in blocks of 128x128, so "
            "quantise the checkpoint first, as the model's was."
        )
    if floats.shape != weight.shape:
        raise MismatchError(
            f"{where} has shape {list(floats.shape)}, but the model's has {list(weight.shape)}. "
            f"{UNCHANGED} A model of another shape needs a fresh start."
        )
    module, components = floats.name[: floats.name.rfind(".") + 1], {}
    for role, component in weight.components.items():
        old = component.info
        name = floats.name if role == "codes" else module + old.name.rpartition(".")[2]
        info = TensorInfo(name, old.dtype, old.shape, old.nbytes, floats._file, floats._offset)
        components[role] = replace(component, info=info)
    source, result = Encoded.plain(floats), replace(weight, name=floats.name, components=components)
    return {
        role: replace(component.info, _layout=Recoded(source, result, role))
        for role, component in components.items()
    }


def as_stored(info: TensorInfo) -> TensorInfo:
    """One pass recodes once. So codes that an adapter goes into are made by a load of their own."""
    if not isinstance(info._layout, Recoded):
        return info

    def make() -> torch.Tensor:
        return Executor().load([make_move("made", info)], parse_options(None, {}))["made"]

    return replace(info, _layout=make)


def check_encoding(new: Encoded, old: Encoded) -> None:
    """Dtypes and shapes can agree where the meaning does not, as in GPTQ's two formats."""
    if new.shape == old.shape and _meaning(new) != _meaning(old):
        codes = new.components["codes"].info
        raise MismatchError(
            f"{quote(codes.name)} in {codes.file} is in another encoding ({new.encoding.name}) "
            f"than the model's ({old.encoding.name}). {UNCHANGED} Quantise both with the same "
            "settings, or start afresh."
        )


def _meaning(weight: Encoded) -> Encoding:
    """Without what has no bearing on this weight's values."""
    encoding = weight.encoding
    rows, columns = (
        block if block < size else WHOLE
        for block, size in zip(encoding.block, weight.stack[1:], strict=True)
    )
    divides = encoding.global_divides and "global" in weight.components
    return replace(
        encoding, name="", block=(rows, columns), global_divides=divides, powers_of_two=False
    )
