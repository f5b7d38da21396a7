"""A dict of views cannot show that its embedding is also the head, so the checkpoint must say."""

import re
import warnings
from collections.abc import Collection, Mapping

from ..delta import Delta
from ..errors import format_names, quote
from .base import Base, has_head, is_embedding
from .mixing import is_uneven, must_stay_tied

_LAYER = re.compile(r"(?:^|\.)(\d+)\.")


def check_views(
    base: Base, held: Collection[str], deltas: Mapping[str, Delta], is_rank: bool
) -> None:
    """`held`: the base's names that the dict has. `is_rank`: the rest may be other ranks'."""
    for names in base.ties:
        own = [name for name in names if name in held]
        # The engine may use the one tensor that it gave us for both.
        may_leak = 0 < len(own) < len(names) and is_uneven(names, deltas)
        if may_leak and not (is_rank and _is_one_end(names, base, held)):
            raise must_stay_tied(names)
    if base.knows_ties:
        return
    for name, delta in deltas.items():
        # Trained rows are meant for a tied head too.
        changes = delta.up is not None or delta.base is not None
        if changes and name in held and is_embedding(name) and not has_head(base.slots):
            warnings.warn(
                f"The adapter changes {quote(name)}, and the dict has no head. If the model uses "
                "that tensor as its head too, the change leaks into the head. Pass the Module, or "
                "use a base checkpoint with a config.json that says whether they are tied.",
                stacklevel=5,
            )


def _is_one_end(names: list[str], base: Base, held: Collection[str]) -> bool:
    """Whether this is a pipeline's first or last stage, with no use for the tie's other name."""

    def layers(of: Collection[str]) -> set[int]:
        return {int(found[1]) for name in of if (found := _LAYER.search(name))}

    own, every = layers(held), layers(base.slots)
    if len(names) != 2 or not own or not own <= every:
        return False
    near, far = (min, max) if names[0] in held else (max, min)
    return near(every) in own and far(every) not in own


def warn_of_untying(source: str, names: Collection[str]) -> None:
    warnings.warn(
        f"The adapter changes {format_names(names)} differently, though {source} ties them. Put "
        "the result into an untied model, or one will overwrite the other. from_pretrained, "
        "load_into and convert do that for you.",
        stacklevel=5,
    )
