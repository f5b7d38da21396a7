"""The arguments that several commands share."""

import os
import re
from typing import Annotated

import typer

_WEIGHTED = re.compile(r"(.+):(-?\d*\.?\d+([eE][-+]?\d+)?)")

Source = Annotated[
    str,
    typer.Argument(help="A file, a folder, an index file, a hub id or a URL.", show_default=False),
]
Dest = Annotated[
    str,
    typer.Argument(
        help="A folder, or a .safetensors, .weights.h5 or .keras file; a path or a URL.",
        show_default=False,
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace DEST if it exists.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a hub id.")]
Prefixes = Annotated[
    list[str] | None,
    typer.Option("--prefix", help="Take only the names under this prefix. Can be repeated."),
]
Dtype = Annotated[str | None, typer.Option(help="Cast floats to this dtype, such as bfloat16.")]
Adapters = Annotated[
    list[str] | None,
    typer.Option(
        "--lora", metavar="ADAPTER[:STRENGTH]", help="Fuse this adapter. Can be repeated."
    ),
]
Dequantize = Annotated[bool, typer.Option("--dequantize", help="Decode quantised weights.")]
Quantize = Annotated[
    str | None, typer.Option(help="Quantise the linear layers: fp8 (by channel) or fp8-block.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]


def parse_adapters(given: list[str] | None) -> dict[str, float] | None:
    """`--lora` values, as the mapping that `lora=` takes."""
    mix: dict[str, float] = {}
    for text in given or ():
        weighted = None if os.path.exists(text) else _WEIGHTED.fullmatch(text)
        source, strength = (weighted[1], float(weighted[2])) if weighted else (text, 1.0)
        if re.search(r":\d+,\d+$", source) and not os.path.exists(source):
            raise ValueError(f"--lora {text} has a comma in its strength; write it as in 0.5")
        if os.path.realpath(source) in map(os.path.realpath, mix):
            raise ValueError(f"--lora names {source} twice; give it once, with its strength")
        mix[source] = strength
    return mix or None
