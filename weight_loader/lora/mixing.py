"""Combines bound adapters, each at its strength, into one delta for each tensor."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch

from ..delta import Delta
from ..errors import AdapterError, format_names, quote
from .base import Base
from .binding import Bound, bind
from .files import Mix


def deltas_for(mix: Mix, base: Base) -> dict[str, Delta]:
    return combine((bind(adapter, base), strength) for adapter, strength in mix)


def combine(mix: Iterable[tuple[Bound, float]]) -> dict[str, Delta]:
    # A sum's bits depend on its order, so the caller's order must not matter.
    ordered = sorted(mix, key=lambda pair: (pair[0].order, pair[1]))
    shares: dict[str, list[tuple[Bound, Delta]]] = defaultdict(list)
    for bound, strength in ordered:
        for name, delta in bound.deltas.items():
            shares[name].append((bound, _scaled(delta, strength)))
    return {name: own[0][1] if len(own) == 1 else _join(name, own) for name, own in shares.items()}


def _scaled(delta: Delta, strength: float) -> Delta:
    if not delta.terms:
        return delta
    if strength != 1:
        delta = replace(delta, terms=tuple((f, own * strength) for f, own in delta.terms))
    if delta.rows is None:
        return delta
    # PEFT adds the factors on top of trained rows, and the executor writes rows last.
    (indices, values), up, down = delta.rows, delta.up, delta.down
    assert up is not None and down is not None
    values = torch.addmm(values.double(), up[indices].double(), down.double()).float()
    return replace(delta, rows=(indices, values))


def _join(name: str, shares: list[tuple[Bound, Delta]]) -> Delta:
    deltas = [delta for _, delta in shares]
    if cause := _conflict(name, shares):
        raise AdapterError(
            f"{format_names([bound.name for bound, _ in shares])} cannot be mixed: all change "
            f"{quote(name)}, and {cause}, so the mix has no one meaning. Use them one at a time."
        )
    rows = [delta.rows for delta in deltas if delta.rows is not None]
    return Delta(
        tuple(term for delta in deltas for term in delta.terms),
        base=next((delta.base for delta in deltas if delta.base is not None), None),
        rows=(torch.cat([r[0] for r in rows]), torch.cat([r[1] for r in rows])) if rows else None,
    )


def _conflict(name: str, shares: list[tuple[Bound, Delta]]) -> str | None:
    deltas = [delta for _, delta in shares]
    if any(delta.magnitude is not None for delta in deltas):
        return "one is a DoRA"
    if len({bound.shapes[name] for bound, _ in shares}) > 1:
        return "one resizes it"
    bases = [delta.base for delta in deltas if delta.base is not None]
    # PEFT saves the untrained embedding under its factors, so those copies agree.
    untrained = all(name in bound.copies for bound, delta in shares if delta.base is not None)
    if len(bases) > 1 and not (untrained and all(torch.equal(bases[0], b) for b in bases[1:])):
        return "more than one replaces it"
    if indices := [delta.rows[0] for delta in deltas if delta.rows is not None]:
        if any(delta.terms or delta.base is not None for delta in deltas):
            return "one replaces some of its rows"
        if len(torch.cat(indices).unique()) < sum(map(len, indices)):
            return "more than one replaces the same row"
    return None
