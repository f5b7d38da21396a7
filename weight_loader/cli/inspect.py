"""weight-loader inspect"""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from fractions import Fraction
from os.path import basename
from typing import Any

import torch
from rich.text import Text

from ..catalog import Catalog, TensorInfo
from ..dtypes import dtype_name
from ..errors import AdapterError, CheckpointError, format_bytes, format_count, format_names
from ..export.hashes import HASH_KEY
from ..formats import read_catalog
from ..formats.checks import read_json
from ..layouts import find_in_folder
from ..lora import is_adapter, open_adapter
from ..lora.files import weights_of
from ..lora.report import describe
from ..plan.options import parse_options
from ..plan.selection import select
from ..sources import Location, resolve
from .arguments import AsJson, Prefixes, Revision, Source
from .output import show, show_facts, show_json
from .tree import tree_lines

_LONGEST_VALUE = 2000
_WORDS = ("qweight", "weight_packed")  # several weights in each integer
# Beside a weight of bytes, these say that each byte holds two.
_OF_NIBBLES = ("_scale_2", ".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")


def command(
    source: Source, prefix: Prefixes = None, revision: Revision = None, as_json: AsJson = False
) -> None:
    """Show what a checkpoint or an adapter holds."""
    location = resolve(source, revision)
    adapter = None
    if is_adapter(location):
        location = weights_of(location)
        adapter = _describe_adapter(source, revision)
    catalog = read_catalog(location)
    infos = select(catalog, parse_options(prefix or None))
    name, metadata = catalog.name, _metadata(catalog)
    files = list(dict.fromkeys(info.file for info in infos))
    bits = _bits(location) if any(info.name.endswith(_WORDS) for info in infos) else 4
    size, elements = (
        sum(info.nbytes for info in infos),
        sum(int(math.prod(i.shape) * _packed(i, catalog, bits)) for i in infos),
    )
    found = find_in_folder(name, location.folder, catalog.tensors, catalog.metadata)
    if as_json:
        totals = {"source": name, "files": files, "bytes": size, "parameters": elements}
        totals |= {"encodings": found.encodings, "encoding_refused": found.refusal}
        details = {"adapter": adapter, "metadata": metadata, "tensors": list(map(_as_data, infos))}
        return show_json(totals | details)

    dtypes = Counter(dtype_name(info.dtype) for info in infos)
    kinds = ", ".join(f"{count:,} {dtype}" for dtype, count in dtypes.most_common())
    facts: list[tuple[str, object]] = [
        ("Source", name),
        ("Files", f"{len(files):,}"),
        ("Tensors", f"{len(infos):,} ({kinds})" if infos else "0"),
        ("Parameters", f"{elements:,}"),
        ("Size", f"{format_bytes(size)} ({size:,} bytes)"),
    ]
    facts += [
        ("Encoding", f"{kind} ({format_count(n, 'weight')})") for kind, n in found.encodings.items()
    ]
    facts += [("Encoding", found.refusal)] if found.refusal else []
    show_facts(facts + _adapter_facts(adapter) if adapter else facts)
    if metadata:
        show(Text("\nMetadata", "underline"))
        show_facts((key, _shortened(value)) for key, value in sorted(metadata.items()))
    return show(Text("\n").join([Text(), *tree_lines(infos)]))


def _bits(location: Location) -> int:
    """Of each weight in a packed integer."""
    with suppress(CheckpointError, LookupError, TypeError, AttributeError, ValueError):
        config = read_json(location.folder.file("config.json"))["quantization_config"]
        if "bits" in config:
            return max(1, int(config["bits"]))
        return max(1, min(int(g["weights"]["num_bits"]) for g in config["config_groups"].values()))
    return 4


def _packed(info: TensorInfo, catalog: Catalog, bits: int) -> Fraction | int:
    """How many parameters each element holds."""
    if info.dtype is torch.int32 and info.name.endswith(_WORDS):
        return Fraction(32, bits)
    is_nibbles = info.dtype is torch.uint8 and (
        info.name.endswith(("weight_packed", "_blocks"))
        or any(info.name + ending in catalog.tensors for ending in _OF_NIBBLES)
    )
    return 2 if is_nibbles or info.dtype is torch.float4_e2m1fn_x2 else 1


def _metadata(catalog: Catalog) -> dict[str, str]:
    """Each shard has a hash of its own, which merging their metadata would hide."""
    hashed = [file for file in catalog.files if HASH_KEY in file.metadata]
    if len(hashed) < 2:
        return catalog.metadata
    hashes = {f"{HASH_KEY} of {basename(f.file.name)}": f.metadata[HASH_KEY] for f in hashed}
    return {key: value for key, value in catalog.metadata.items() if key != HASH_KEY} | hashes


def _describe_adapter(source: str, revision: str | None) -> dict[str, Any]:
    try:
        return asdict(describe(open_adapter(source, revision=revision)))
    except AdapterError as error:  # its tensors are still worth a look
        return {"refused": str(error)}


def _adapter_facts(adapter: dict[str, Any]) -> list[tuple[str, object]]:
    if "refused" in adapter:
        return [("Adapter", f"cannot be fused: {adapter['refused']}")]
    kinds = Counter(target.rpartition(".")[2] for target in adapter["targets"])
    return [
        ("Adapter", ", ".join([f"LoRA in the {adapter['dialect']} dialect", *adapter["features"]])),
        ("Base model", adapter["base_model"] or "not stated"),
        ("Rank", ", ".join(map(str, adapter["ranks"]))),
        ("Scale", ", ".join(f"{scale:.4g}" for scale in adapter["scales"])),
        ("Targets", f"{format_count(kinds.total(), 'module')}: {format_names(kinds)}"),
    ]


def _as_data(info: TensorInfo) -> dict[str, object]:
    kind = {"dtype": dtype_name(info.dtype), "shape": info.shape}
    return {"name": info.name, **kind, "nbytes": info.nbytes, "file": info.file}


def _shortened(value: str) -> str:
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{value[:_LONGEST_VALUE]}... ({len(value):,} characters; --json gives all)"
