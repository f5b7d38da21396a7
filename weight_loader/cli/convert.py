"""weight-loader convert"""

from typing import Annotated, Any

import typer

from .. import modelspec
from ..errors import format_bytes
from ..export.conversion import write_converted
from ..export.safetensors import DEFAULT_SHARD_SIZE
from .arguments import (
    Adapters,
    AsJson,
    Dequantize,
    Dest,
    Dtype,
    Force,
    Prefixes,
    Quantize,
    Revision,
    Source,
    parse_adapters,
)
from .output import show_facts, show_json, wants_progress

_PRESETS = {"hunyuan-video-lora": modelspec.hunyuan_video_lora}


def _field(help: str) -> Any:
    return typer.Option(help=f"ModelSpec: {help}")


def command(
    source: Source,
    dest: Dest,
    dtype: Dtype = None,
    dequantize: Dequantize = False,
    quantize: Quantize = None,
    lora: Adapters = None,
    prefix: Prefixes = None,
    max_shard_size: Annotated[
        str, typer.Option(help="The most tensor data in each file of a folder.")
    ] = DEFAULT_SHARD_SIZE,
    force: Force = False,
    revision: Revision = None,
    as_json: AsJson = False,
    preset: Annotated[str | None, _field(f"Defaults for the rest: {', '.join(_PRESETS)}.")] = None,
    architecture: Annotated[str | None, _field("With /lora at its end for an adapter.")] = None,
    implementation: Annotated[str | None, _field("The name or URL of its code.")] = None,
    title: Annotated[str | None, _field("The model's name.")] = None,
    author: Annotated[str | None, _field("Who made it.")] = None,
    description: Annotated[str | None, _field("What it is for.")] = None,
    license: Annotated[str | None, _field("The name or URL of its license.")] = None,
    tags: Annotated[list[str] | None, _field("With commas between, or repeated.")] = None,
    merged_from: Annotated[list[str] | None, _field("Fused adapters' titles are added.")] = None,
    resolution: Annotated[str | None, _field("Such as 1280x720.")] = None,
    timestep_range: Annotated[str | None, _field("Such as 0,1000.")] = None,
    date: Annotated[str | None, _field("ISO 8601, such as 2025-01-31T12:00:00Z.")] = None,
    data_format: Annotated[str | None, _field("The data format of a text model.")] = None,
) -> None:
    """Write a checkpoint in another format or dtype, quantised, or with adapters fused."""
    fields: dict[str, Any] = {
        "architecture": architecture,
        "implementation": implementation,
        "title": title,
        "author": author,
        "description": description,
        "license": license,
        "tags": tags or None,
        "merged_from": merged_from or None,
        "resolution": resolution,
        "timestep_range": timestep_range,
        "date": date,
        "data_format": data_format,
    }
    metadata = None
    if preset is not None:
        if preset not in _PRESETS:
            raise ValueError(f"--preset must be {' or '.join(_PRESETS)}, not {preset!r}")
        metadata = _PRESETS[preset](**fields)
    elif any(value is not None for value in fields.values()):
        metadata = modelspec.build_metadata(**fields)

    written = write_converted(
        source,
        dest,
        metadata,
        max_shard_size,
        force,
        prefix=prefix or None,
        revision=revision,
        dtype=dtype,
        dequantize=dequantize,
        quantize=quantize,
        lora=parse_adapters(lora),
        progress=wants_progress(),
    )
    size, files = sum(written.files.values()), list(written.files)
    if as_json:
        totals = {"dest": written.dest, "tensors": written.tensors, "bytes": size}
        return show_json(totals | {"files": files})
    return show_facts(
        [
            ("Wrote", written.dest),
            ("Tensors", f"{written.tensors:,}"),
            ("Files", f"{len(files):,}"),
            ("Size", f"{format_bytes(size)} ({size:,} bytes)"),
        ]
    )
