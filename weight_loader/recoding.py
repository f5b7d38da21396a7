"""`dequantize=`, `quantize=` and adapters on quantised weights, as catalogs of recoded tensors.

Whatever is asked, the checkpoint is first seen as the unquantised model, and adapters are bound to
that. Then each weight stays decoded, gets new codes, or goes back into its own.
"""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .catalog import Catalog, TensorInfo, in_memory
from .delta import Delta
from .dtypes import CASTABLE, parse_dtype
from .encoding import TARGETS, Component, Encoded, Recoded, Role, grid_shape, per_block
from .errors import AdapterError, CheckpointError, MismatchError, format_names, quote
from .fill.match import Match, Matcher
from .layouts import Quantisation, find_in_folder, read_config
from .lora import Adapter
from .lora.base import Base, Stored
from .lora.loading import AdaptedCatalog, Fuser
from .plan.options import Options
from .sources import Location
from .target import Model
from .target.transformers import model_of

# Embeddings, heads, norms and routers, by the last component of their module's name.
_SPARED = re.compile(
    r".*(embed|norm|router).*|(.*_)?(emb|embs|head)|wte|wpe|shared|output|score|classifier|gate"
    r"|shared_expert_gate|relative_attention_bias|ln(_.*)?"
)


class Recodings:
    """One checkpoint, as a load's options want to see it."""

    def __init__(
        self, catalog: Catalog, location: Location, matcher: Matcher, fuser: Fuser
    ) -> None:
        self._catalog, self._location, self._stored = catalog, location, (matcher, fuser)
        # Loading layer by layer asks for the same thing again and again.
        self._last: tuple[Catalog, object, AdaptedCatalog, Matcher] | None = None

    def forget(self) -> None:
        self._last = None
        if "_decoded" in vars(self):
            self._decoded[2].forget()

    @cached_property
    def quantisation(self) -> Quantisation:
        catalog = self._catalog
        return find_in_folder(
            catalog.name, self._location.folder, catalog.tensors, catalog.metadata
        )

    def quantisation_of(self, stored: Stored) -> Quantisation:
        """`stored` may have stacked the checkpoint's experts, as a model does."""
        catalog, found = self._catalog, self.quantisation
        if not found.weights or stored is self._stored[1].stored:
            return found
        tensors = {n: info for n, info in stored.tensors.items() if n not in stored.aliases}
        return find_in_folder(catalog.name, self._location.folder, tensors, catalog.metadata)

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        return read_config(self._location.folder)

    @cached_property
    def _decoded(self) -> tuple[Catalog, Matcher, Fuser]:
        if self.quantisation.refusal:
            raise CheckpointError(self.quantisation.refusal)
        if not self.quantisation.weights:
            return self._catalog, *self._stored
        tensors = decoded(self._catalog.tensors, self.quantisation, _dtype_in(self._config))
        catalog = replace(self._catalog, tensors=tensors)
        return catalog, Matcher(catalog), Fuser(catalog, self._location)

    def _is_as_stored(self, options: Options) -> bool:
        if options.dequantize or options.quantize:
            return False
        return options.lora is None or not self.quantisation.can_be_decoded

    @property
    def adapter_base(self) -> Base:
        fuser = self._decoded[2] if self.quantisation.can_be_decoded else self._stored[1]
        return fuser.stored.base

    def base_for(self, options: Options) -> Base:
        """What these options' adapters are bound to."""
        return (self._stored[1] if self._is_as_stored(options) else self._decoded[2]).stored.base

    def adapt_catalog(self, options: Options) -> AdaptedCatalog:
        if not self._is_as_stored(options):
            return self._recoded(options)[0]
        try:
            return self._stored[1].adapt_catalog(options)
        except AdapterError as error:
            raise with_refusal(error, self.quantisation.refusal) from None

    def as_floats(self, options: Options) -> Catalog:
        """For a caller that binds the adapters itself. It refuses those that cannot be right."""
        if self.quantisation.rescaled_by:
            self._recoded(options)
        return self._decoded[0]

    def adapt_match(self, model: Model, options: Options) -> tuple[Match, dict[str, Delta]]:
        """The deltas go by the model's names."""
        if options.dequantize and not options.quantize:
            self.as_floats(options)
            _, matcher, fuser = self._decoded
            return fuser.adapt_match(matcher.match(model, options), options)
        if not self._is_as_stored(options):
            return self._match_recoded(model, options)
        try:
            return self._stored[1].adapt_match(self._stored[0].match(model, options), options)
        except AdapterError as error:
            raise with_refusal(error, self.quantisation.refusal) from None

    def _match_recoded(self, model: Model, options: Options) -> tuple[Match, dict[str, Delta]]:
        try:
            adapted, matcher = self._recoded(options)
        except AdapterError:
            # It may leave the codes alone, and bring a head that only the model has.
            with suppress(AdapterError):
                if not options.quantize:
                    return self._stored[1].adapt_match(
                        self._stored[0].match(model, options), options
                    )
            raise
        found = matcher.match(model, options)
        if lost := adapted.deltas.keys() - found.catalog.tensors.keys():
            raise AdapterError(
                f"The model has other names for {format_names(sorted(lost), 4)}, which the adapter "
                "changes beside quantised weights. Fuse it with convert(), and load the result."
            )
        pairs = found.pairs.items()
        return found, {n: adapted.deltas[i.name] for n, i in pairs if i.name in adapted.deltas}

    def _recoded(self, options: Options) -> tuple[AdaptedCatalog, Matcher]:
        adapted = self._decoded[2].adapt_catalog(options)
        scale_dtype = options.dtype if isinstance(options.dtype, torch.dtype) else None
        key, last = (options.dequantize, options.quantize, scale_dtype), self._last
        if last and last[0] is adapted.catalog and last[1] == key:
            return last[2:]
        if self.quantisation.weights.keys() & adapted.deltas.keys():
            for adapter, _ in adapted.mix:
                check_basis(adapter, self.quantisation)
        if options.quantize:
            result = self._quantised(adapted, options.quantize, scale_dtype)
        else:
            result = adapted if options.dequantize else self._fused(adapted)
        made = result, Matcher(result.catalog)
        is_part = options.prefixes is not None or options.names is not None
        self._last = (adapted.catalog, key, *made) if is_part else None
        return made

    def _fused(self, adapted: AdaptedCatalog) -> AdaptedCatalog:
        weights, tensors, spent = self.quantisation.weights, {}, self.quantisation.spent
        for name, info in adapted.catalog.tensors.items():
            if (weight := weights.get(name)) is None:
                if isinstance(info._layout, Recoded):
                    raise AdapterError(
                        f"The adapter unties {quote(name)} from a quantised weight. Pass "
                        "dequantize=True or quantize= as well."
                    )
                tensors[name] = info
                continue
            if (delta := adapted.deltas.get(name)) is not None:
                tensors |= with_delta(weight, delta)
            for stored in weight.names:
                tensors.setdefault(stored, self._catalog.tensors[stored])
        tensors |= {
            n: i for n, i in self._catalog.tensors.items() if n in spent and n not in tensors
        }
        deltas = {name: delta for name, delta in adapted.deltas.items() if name not in weights}
        return replace(adapted, catalog=replace(adapted.catalog, tensors=tensors), deltas=deltas)

    def _quantised(
        self, adapted: AdaptedCatalog, target: str, scale_dtype: torch.dtype | None
    ) -> AdaptedCatalog:
        tensors, deltas, given = {}, dict(adapted.deltas), adapted.catalog.tensors
        for name, info in given.items():
            if not self.is_linear(info):
                tensors[name] = info
                continue
            delta = deltas.pop(name, None)
            if delta is not None and delta.base is not None:
                info, delta = in_memory(name, delta.base), replace(delta, base=None)
            for made in quantised(info, delta, target, scale_dtype):
                if made.name != name and made.name in given:
                    raise MismatchError(
                        f"{self._catalog.name} already has a {quote(made.name)} beside the "
                        f"unquantised {quote(name)}. Remove it, as the new scales take that name."
                    )
                tensors[made.name] = made
        if len(tensors) == len(given):
            raise MismatchError(
                f"{self._catalog.name} has no linear layer to quantise: a matrix of floats named "
                "'….weight' that is not an embedding, a head or a router."
            )
        return replace(adapted, catalog=replace(adapted.catalog, tensors=tensors), deltas=deltas)

    def is_linear(self, info: TensorInfo) -> bool:
        module, _, leaf = info.name.rpartition(".")
        if (
            leaf != "weight"
            or len(info.shape) != 2
            or info.dtype not in CASTABLE
            or not info.nbytes
        ):
            return False
        is_spared = _SPARED.fullmatch(module.rpartition(".")[2]) or "router" in module
        return not is_spared and module not in self._other_modules

    @cached_property
    def _other_modules(self) -> set[str]:
        """What the architecture shows to be no linear layer, whatever its name: GPT-2's Conv1D."""
        model = model_of(self._config) if "architectures" in self._config else None
        if model is None:
            return set()
        head = model.get_output_embeddings()
        names = [n for n, m in model.named_modules() if m is head or not isinstance(m, nn.Linear)]
        return {*names, *(name.removeprefix(f"{model.base_model_prefix}.") for name in names)}


def with_refusal(error: AdapterError, refusal: str | None) -> AdapterError:
    """Adds why the weight that an adapter was refused for cannot be decoded."""
    is_cause = refusal and "which is quantised" in str(error)
    return AdapterError(f"{error} {refusal}") if is_cause else error


def _dtype_in(config: Mapping[str, Any]) -> torch.dtype:
    for section in (config, config.get("text_config")):
        for key in ("dtype", "torch_dtype") if isinstance(section, Mapping) else ():
            with suppress(TypeError, ValueError):
                if section and (dtype := parse_dtype(section.get(key))) in CASTABLE:
                    return dtype
    return torch.bfloat16


def _described(
    like: TensorInfo, name: str, dtype: torch.dtype, shape: tuple[int, ...]
) -> TensorInfo:
    nbytes = math.prod(shape) * dtype.itemsize
    return TensorInfo(name, dtype, shape, nbytes, like._file, like._offset)


def as_floats(weight: Encoded, dtype: torch.dtype) -> TensorInfo:
    made = _described(weight.components["codes"].info, weight.name, dtype, weight.shape)
    return replace(made, _layout=Recoded(weight))


def decoded(
    tensors: Mapping[str, TensorInfo], quantisation: Quantisation, dtype: torch.dtype
) -> dict[str, TensorInfo]:
    """The tensors of the unquantised model. Each weight is where its codes were."""
    by_codes = {w.components["codes"].info.name: w for w in quantisation.weights.values()}
    result = {}
    for name, info in tensors.items():
        if weight := by_codes.get(name):
            result[weight.name] = as_floats(weight, dtype)
        elif name not in quantisation.spent:
            result[name] = info
    return result


def quantised(
    info: TensorInfo, delta: Delta | None, target: str, scale_dtype: torch.dtype | None = None
) -> Iterator[TensorInfo]:
    """A matrix's codes and scales, in one of the encodings of `quantize=`."""
    source = info._layout.source if isinstance(info._layout, Recoded) else Encoded.plain(info)
    encoding, stack = TARGETS[target], source.stack
    density = per_block(encoding.block)
    grid = grid_shape(stack, density)
    # compressed-tensors keeps scales in the model's dtype.
    dtype = scale_dtype if scale_dtype in CASTABLE else info.dtype
    if target == "fp8-block" or dtype not in (torch.bfloat16, torch.float16):
        dtype = torch.float32
    suffix, e4m3 = "_scale_inv" if target == "fp8-block" else "_scale", torch.float8_e4m3fn
    codes = _described(info, info.name, e4m3, info.shape)
    scales = _described(info, info.name + suffix, dtype, grid[-len(info.shape) :])
    components: dict[Role, Component] = {
        "codes": Component(codes, e4m3, stack, (Fraction(1), Fraction(1))),
        "scales": Component(scales, dtype, grid, density),
    }
    result = Encoded(info.name, info.shape, encoding, components)
    for role, component in components.items():
        yield replace(component.info, _layout=Recoded(source, result, role, delta))


def check_is_addition(weight: Encoded, delta: Delta) -> None:
    if delta.base is not None:
        raise AdapterError(
            f"The adapter replaces all of {quote(weight.name)}, which is quantised "
            f"({weight.encoding.name}). Load it with dequantize=True or quantize= as well."
        )


def with_delta(weight: Encoded, delta: Delta) -> dict[str, TensorInfo]:
    """Those of a quantised weight's tensors that a delta changes."""
    check_is_addition(weight, delta)
    return {
        (info := weight.components[role].info).name: replace(
            info, _layout=Recoded(weight, weight, role, delta)
        )
        for role in weight.changing
    }


def check_basis(adapter: Adapter, quantisation: Quantisation) -> None:
    """Refuses an adapter of the original model, where the quantiser has rescaled the weights."""
    if quantisation.rescaled_by is None:
        return
    source = quantisation.source
    configs = (factors.config for factors in adapter._contents.factors)
    base = next((config.base_model for config in configs if config and config.base_model), None)
    if base and _is_same_model(base, source):
        return
    raise AdapterError(
        f"{adapter._name} cannot be fused into {source}: {quantisation.rescaled_by} has rescaled "
        "its weights, so they are not those of the model that the adapter was trained on"
        f"{f', {quote(base)}' if base else ''}. Fuse it into that model, then quantise. If it was "
        "trained on this very checkpoint, name that as base_model_name_or_path in its config."
    )


def _is_same_model(base: str, source: str) -> bool:
    in_hub_cache = f"/models--{base.replace('/', '--')}/snapshots/" in source
    on_hub = source.removeprefix("hf://").partition("@")[0] == base
    return on_hub or in_hub_cache or os.path.realpath(base) == os.path.realpath(source)
