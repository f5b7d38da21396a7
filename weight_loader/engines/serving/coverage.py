"""Whether a recording has filled each parameter. The engines would serve what the memory held."""

from ...dtypes import CASTABLE
from ...errors import MismatchError, format_names
from .parameters import Parameter

STACKS = ("w13_", "w2_")
WEIGHTS = {
    prefix + leaf
    for prefix in ("", *STACKS)
    for leaf in ("weight", "qweight", "weight_packed", "bias")
}


def refuse_lacking(lacking: list[Parameter], source: str) -> None:
    if not lacking:
        return
    names = [parameter.name for parameter in lacking]
    given = dict.fromkeys(write.name for write in lacking[0].writes if write.name)
    hint = f" Of the first, it holds only {format_names(given, 4)}." if given else ""
    raise MismatchError(
        f"{source} lacks weights for the model's {format_names(names)}.{hint} Check that the "
        "checkpoint is complete, and that config.json belongs to it."
    )


def is_partly_written(parameter: Parameter) -> bool:
    """Of a packed weight, or a stack of experts. What other operations wrote cannot be counted."""
    if parameter.spoiled_by:
        return False
    if parameter.leaf.startswith(STACKS):
        is_retyped = any(write.dtype is not parameter.dtype for write in parameter.writes)
        return not is_retyped and _lacks_experts(parameter)
    return _has_gaps(parameter)


def lacking_scales(parameters: list[Parameter]) -> list[Parameter]:
    """Packed scales and zero points that came from fewer stored tensors than their weight did."""
    weights = {
        (p.module, _stack(p)): p
        for p in parameters
        if p.leaf in WEIGHTS and not p.leaf.endswith("bias")
    }
    return [
        p
        for p in parameters
        # Calibration leaves no input scale for an expert that it never reached.
        if ("scale" in p.leaf or "zero" in p.leaf) and "input" not in p.leaf
        if (weight := weights.get((p.module, _stack(p))))
        if None not in (sources := {write.name for write in p.writes})
        if 0 < len(sources) < len({write.name for write in weight.writes} - {None}) and _has_gaps(p)
    ]


def _stack(parameter: Parameter) -> str:
    return next(filter(parameter.leaf.startswith, STACKS), "")


def _has_gaps(parameter: Parameter) -> bool:
    written = {(write.span, write.dtype.itemsize) for write in parameter.writes}
    size = parameter.span.numel * parameter.dtype.itemsize
    return sum(span.numel * itemsize for span, itemsize in written) < size


def _lacks_experts(parameter: Parameter) -> bool:
    """Kernels pad the experts in ways of their own, but each expert gets as much as the next."""
    count, step = parameter.span.shape[0], parameter.span.strides[0]
    written = [0] * count
    for span in {write.span for write in parameter.writes}:
        first, last = span.offset - parameter.span.offset, span.end - 1 - parameter.span.offset
        experts = range(first // step, last // step + 1)
        for expert in experts:
            written[expert] += span.numel // len(experts)
    # Plain floats are never half padding, so then the gate or the up projection is missing.
    is_plain = parameter.dtype in CASTABLE
    return min(written) < max(written) or (is_plain and 2 * sum(written) <= parameter.span.numel)
