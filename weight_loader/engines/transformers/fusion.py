"""`lora=`: which deltas are fused while reading, and which once the model is built."""

from dataclasses import replace
from typing import Any

import torch

from ...catalog import Catalog, TensorInfo, in_memory
from ...delta import Delta
from ...errors import AdapterError, format_names
from ...execute import Executor
from ...lora.base import Base, of_checkpoint, of_model
from ...lora.files import Mix
from ...lora.loading import resized
from ...lora.mixing import deltas_for
from ...plan.moves import make_move
from ...plan.options import Options
from ...sources import Location
from ...target import Target
from .skeleton import Skeleton, sketch


def plan_fusion(
    catalog: Catalog,
    location: Location,
    mix: Mix,
    skeleton: Skeleton,
    stored: dict[str, TensorInfo],
    config: Any,
    dtype: torch.dtype,
) -> tuple[Skeleton, dict[str, Delta], dict[str, Delta]]:
    """The deltas to fuse while reading, by stored name, and those to fuse later, by the model's."""
    base = _base(skeleton, stored)
    try:
        deltas = deltas_for(mix, replace(base, model=None, may_grow=True))
    except AdapterError:
        if (early := _bind_to_stored(catalog, location, mix, stored)) is not None:
            return skeleton, early, {}
        deltas = deltas_for(mix, replace(base, may_grow=True))
    model = skeleton.model
    for name, delta in deltas.items():
        if delta.base is not None and delta.base.shape != model.tensors[name].shape:
            config.get_text_config().vocab_size = len(delta.base)
            skeleton = sketch(type(model.model), config, dtype, stored)
            deltas = deltas_for(mix, _base(skeleton, stored))
            break
    skeleton.model.splits(deltas)  # refuses now what cannot be untied

    uneven = skeleton.model.ties.broken_by(deltas)
    early, done = {}, set()
    for key, name in skeleton.becomes.items():
        if key not in skeleton.as_is or name not in deltas:
            continue
        if name not in uneven:
            early[key] = deltas[name]
            done.add(name)
        elif resized(stored[key], deltas[name]) is not stored[key]:
            early[key] = Delta(base=deltas[name].base)
    done.update(skeleton.model.ties.with_twins(done))
    return skeleton, early, {name: delta for name, delta in deltas.items() if name not in done}


def _base(skeleton: Skeleton, stored: dict[str, TensorInfo]) -> Base:
    base = of_model(skeleton.model)
    slots = dict(base.slots)
    if skeleton.is_quantised:
        # The skeleton has floats where the checkpoint has packed values, perhaps by other names.
        dtypes = {name: stored[key].dtype for key, name in skeleton.becomes.items()}
        for name, slot in base.slots.items():
            packed = slot.dtype if name in base.ties else torch.uint8
            slots[name] = replace(slot, dtype=dtypes.get(name, packed))
    return replace(base, slots=slots)


def _bind_to_stored(
    catalog: Catalog, location: Location, mix: Mix, stored: dict[str, TensorInfo]
) -> dict[str, Delta] | None:
    """An adapter that has the file's names is fused before transformers restacks anything."""
    base = of_checkpoint(catalog, location).base
    try:
        deltas = deltas_for(mix, replace(base, sketch=None, may_grow=False))
    except AdapterError:
        return None
    taken = {info.name for info in stored.values()}  # an overlay may have taken one's place
    if base.ties.broken_by(deltas) or any(taken.isdisjoint(base.ties.of(n)) for n in deltas):
        return None
    return {key: deltas[info.name] for key, info in stored.items() if info.name in deltas}


def fuse_in_place(
    loaded: Any,
    deltas: dict[str, Delta],
    skeleton: Skeleton,
    stored: dict[str, TensorInfo],
    options: Options,
) -> None:
    """For the tensors that transformers restacked, or tied."""
    model = Target(loaded)
    if offloaded := [name for name in deltas if model.tensors[name].is_meta]:
        raise AdapterError(
            f"device_map offloads {format_names(offloaded, 4)}, where the adapter cannot be fused. "
            "Merge it with weight-loader convert, and load the result."
        )
    # Where the file still has the values, start from them, so that a cast is rounded only once.
    sources = model.ties.spread({skeleton.becomes[key]: stored[key] for key in skeleton.as_is})
    with model.untying(deltas):
        twins = model.ties.repeats(deltas)
        moves = [
            make_move(name, sources.get(name) or in_memory(name, tensor), delta=delta, into=tensor)
            for name, delta in deltas.items()
            if name not in twins
            for tensor in [model.tensors[name]]
        ]
        Executor().load(moves, options)
