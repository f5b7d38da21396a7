"""Warns of tensors that a warm start copies as they are, though they belong with a moved one."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping

from ..bits import as_bytes, same_bits
from ..catalog import Catalog
from ..checkpoint import Checkpoint
from ..errors import format_names, quote
from .tensors import Remap

# In a TensorFlow checkpoint, a Keras 3 optimizer goes by any name, but its lists do not.
_OPTIMIZER = re.compile(
    r"optimi[sz]er|/(adam|adagrad|adadelta|momentum|rmsprop|ftrl)|\.(exp_avg|momentum_buffer)"
    r"|/_(variables|momentums|velocities|velocity_hats|accumulators)/\d",
    re.IGNORECASE,
)
_THE_MODELS_OWN = "/_trainable_variables/"


def warn_of_optimizer(catalog: Catalog, remaps: Mapping[str, Remap]) -> None:
    shapes = {remap.info.shape for remap in remaps.values()}
    slots = [
        name for name in catalog.tensors if _OPTIMIZER.search(name) and _THE_MODELS_OWN not in name
    ]
    # Once the caller has named some, the rest may well be those of another variable.
    shapes -= {remaps[name].info.shape for name in slots if name in remaps}
    if left := [name for name in slots if catalog.tensors[name].shape in shapes]:
        warnings.warn(
            f"{format_names(left)} may be the optimizer's state for a moved tensor, but are copied "
            'as they are. To resume training, name them in tensors too, with the fill "zeros".',
            stacklevel=3,
        )


def warn_of_ties(source: Checkpoint, remaps: Mapping[str, Remap]) -> None:
    """A file that stores both copies of a tied matrix shows the tie only by their equal values."""
    kinds = {(r.info.dtype, r.info.shape) for r in remaps.values()}
    kinds = {(dtype, shape) for dtype, shape in kinds if len(shape) > 1 and all(shape)}
    infos = [i for i in source._catalog.tensors.values() if (i.dtype, i.shape) in kinds]
    if all(info.name in remaps for info in infos):
        return
    # First rows tell nearly all tensors apart, so few are read whole.
    first_rows = {info.name: (slice(0, 1),) for info in infos}
    rows = source.load(names=list(first_rows), slices=first_rows)
    alike = defaultdict(list)
    for info in infos:
        alike[info.dtype, info.shape, bytes(as_bytes(rows[info.name]))].append(info.name)
    for names in alike.values():
        moved = next((name for name in names if name in remaps), None)
        if moved and (twins := [n for n in names if n not in remaps and _equal(source, moved, n)]):
            warnings.warn(
                f"{format_names(twins)} has the same values as {quote(moved)}, so they may be "
                "tied, but it is copied as it is. To keep them equal, name it in tensors too.",
                stacklevel=3,
            )


def _equal(source: Checkpoint, *names: str) -> bool:
    return same_bits(*source.load(names=list(names)).values())
