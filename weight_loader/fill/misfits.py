"""Why a stored tensor does not fit the model's, and the errors that say so."""

import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from ..box import Shape
from ..dtypes import CASTABLE, dtype_name
from ..errors import LEFT_EMPTY, MismatchError, format_names, quote, suggest
from .match import Match

UNTOUCHED = "Nothing was loaded."

_COMPANION = re.compile("scale|zero|g_idx")
_DECODE = " If only the checkpoint is quantised, pass dequantize=True instead."


def has_companions(names: Iterable[str]) -> bool:
    """Whether some look like a quantised weight's scales or zero points."""
    return any(_COMPANION.search(name.rpartition(".")[2]) for name in names)


def misfit(shape: Shape, dtype: torch.dtype, tensor: torch.Tensor) -> str | None:
    """Integers of two widths fit here, whatever their values."""
    if shape == (0,) and tensor.numel():
        return LEFT_EMPTY
    if shape != tensor.shape:
        return f"has shape {list(shape)}, but the model's has {list(tensor.shape)}"
    if dtype is tensor.dtype or CASTABLE.keys() >= {dtype, tensor.dtype}:
        return None
    if any(kind.is_floating_point or kind.is_complex for kind in (dtype, tensor.dtype)):
        cause = _other_dtype(dtype, tensor.dtype)
        return f"{cause}, and a quantised or integer tensor is never converted to or from a float"
    return None


def are_integers(stored: torch.dtype, dtype: torch.dtype) -> bool:
    """Of two dtypes that are no `misfit`: whether only the values can tell if they fit."""
    return stored is not dtype and stored not in CASTABLE


def overflow(values: torch.Tensor, dtype: torch.dtype) -> str | None:
    converted = values.to(dtype)
    is_same = torch.equal(converted.to(values.dtype), values)
    if is_same and torch.equal(converted.double(), values.double()):
        return None
    return f"{_other_dtype(values.dtype, dtype)}, which cannot hold its values"


def _other_dtype(stored: torch.dtype, dtype: torch.dtype) -> str:
    return f"is {dtype_name(stored)}, but the model's is {dtype_name(dtype)}"


def misfit_error(found: Match, misfits: Mapping[str, str], outcome: str) -> MismatchError:
    def stored(name: str) -> str:
        info = found.pairs.get(name)
        return f"{quote(info.name if info else name)} in {info.file if info else found.source}"

    shown = [f"{stored(name)} {cause}" for name, cause in list(misfits.items())[:5]]
    more = f"; and {len(misfits) - len(shown):,} more" if len(misfits) > len(shown) else ""
    return MismatchError(
        f"{'; '.join(shown)}{more}. {outcome} Check the model's config, or pass "
        f"skip_mismatch=True to load the rest.{_DECODE * has_companions(found.unexpected)}"
    )


def tie_error(first: str, name: str, files: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"The model ties {quote(first)} to {quote(name)}, but they are stored with different "
        f"values, in {' and '.join(dict.fromkeys(files))}. Untie them, or leave one out."
    )


def check_strictly(
    found: Match, missing: list[str], unexpected: list[str], filled: set[str], outcome: str
) -> None:
    model, problems = found.target, []
    if missing:
        problems.append(f"It lacks {format_names(missing)}, which the model has.")
    if unexpected := [name for name in unexpected if name not in found.beside]:
        nearest = suggest(unexpected[0], missing or model.whole().tensors)
        problems.append(f"It has {format_names(unexpected)}, which the model lacks. {nearest}")
    tensors, absent = model.views | model.transient, set(missing)
    on_meta = [
        n for n in found.expected if tensors[n].is_meta and n not in filled and n not in absent
    ]
    if on_meta:
        problems.append(
            f"It would leave {format_names(on_meta)} on the meta device. Build such buffers on a "
            "real device, as accelerate's init_empty_weights() does."
        )
    if problems:
        raise MismatchError(
            f"{found.source} does not fit the model. {' '.join(problems)} {outcome} Map "
            f"the names with rename=, or pass strict=False.{_DECODE * has_companions(unexpected)}"
        )
