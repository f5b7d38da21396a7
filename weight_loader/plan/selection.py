"""Which tensors a load wants, under which names, and which part of each."""

import operator
from collections.abc import Mapping
from typing import Any

from ..box import Box
from ..catalog import Catalog, TensorInfo
from ..errors import MismatchError, quote, suggest
from .options import Options


def select(catalog: Catalog, options: Options) -> list[TensorInfo]:
    """The tensors that `prefix` and `names` choose, in read order."""
    tensors, wanted = catalog.tensors, None
    if options.prefixes is not None:
        wanted = {name for prefix in options.prefixes for name in _under(catalog, prefix)}
    if isinstance(options.names, tuple):
        for name in options.names:
            catalog.check_has(name, "names")
        wanted = set(options.names) if wanted is None else wanted.intersection(options.names)
    if isinstance(options.slices, Mapping):
        for name in options.slices:
            catalog.check_has(name, "slices")

    if wanted is None:
        infos = list(tensors.values())
    else:
        infos = [tensors[name] for name in sorted(wanted, key=catalog.index.position.__getitem__)]
    return list(filter(options.names, infos)) if callable(options.names) else infos


def _under(catalog: Catalog, prefix: str) -> list[str]:
    if (found := catalog.index.under(prefix)) or not prefix:
        return found
    # Compare like with like: the known names, cut to about as many components as the prefix has.
    depth = prefix.replace("/", ".").count(".") + 1
    known = (_leading(name, count) for count in (depth, depth + 1) for name in catalog.tensors)
    raise MismatchError(
        f"No tensor in {catalog.name} has the prefix {quote(prefix)}; a prefix matches whole "
        f"components. {suggest(prefix, known)}"
    )


def _leading(name: str, count: int) -> str:
    return name[: len(".".join(name.replace("/", ".").split(".")[:count]))]


def rename(infos: list[TensorInfo], options: Options) -> tuple[list[TensorInfo], list[str]]:
    """The tensors that `rename` does not skip, and the name that each gets."""
    if options.rename is None:
        return infos, [info.name for info in infos]
    renamed: dict[str, TensorInfo] = {}
    for info in infos:
        if (name := options.rename(info.name)) is None:
            continue
        if not isinstance(name, str):
            raise TypeError(f"rename must give a str or None, but gave {name!r} for {info.name!r}")
        if (other := renamed.setdefault(name, info)) is not info:
            raise MismatchError(
                f"rename gives both {quote(other.name)} and {quote(info.name)} the name "
                f"{quote(name)}. Rename one of them otherwise, or to None."
            )
    return list(renamed.values()), list(renamed)


def part_for(info: TensorInfo, options: Options) -> Box | None:
    """The part of a tensor that `slices` asks for, or None for all of it."""
    if options.slices is None:
        return None
    wanted = options.slices(info) if callable(options.slices) else options.slices.get(info.name)
    return None if wanted is None else parse_part(info, wanted)


def _is_whole_slice(axis: object) -> bool:
    bounds = (axis.start, axis.stop, axis.step) if isinstance(axis, slice) else ("",)
    return all(bound is None or hasattr(bound, "__index__") for bound in bounds)


def parse_part(info: TensorInfo, wanted: object) -> Box | None:
    given: list[Any] = list(wanted) if isinstance(wanted, tuple | list) else [wanted]
    if given.count(...) == 1:
        at = given.index(...)
        given[at : at + 1] = [slice(None)] * (len(info.shape) - len(given) + 1)
    if not all(map(_is_whole_slice, given)):
        raise TypeError(f"slices for {quote(info.name)} must be slices of ints, not {wanted!r}")
    if len(given) > len(info.shape):
        raise MismatchError(
            f"slices gives {len(given)} slices for {quote(info.name)} in {info.file}, whose shape "
            f"is {list(info.shape)}."
        )
    given += [slice(None)] * (len(info.shape) - len(given))
    if any(axis.step is not None and operator.index(axis.step) < 1 for axis in given):
        raise ValueError(f"slices for {quote(info.name)} must have a step of 1 or more")
    part = Box.whole(info.shape).narrow(given)
    return None if part.shape == info.shape else part
