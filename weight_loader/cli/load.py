"""weight-loader load"""

import time
from typing import Annotated, Any, cast

import typer

from .. import checkpoint
from ..errors import format_bytes, format_count
from ..execute import Executor
from ..execute.executor import collect
from ..plan.options import Io, LoadOptions, parse_options
from .arguments import (
    Adapters,
    AsJson,
    Dequantize,
    Dtype,
    Prefixes,
    Quantize,
    Revision,
    Source,
    parse_adapters,
)
from .output import show_facts, show_json, wants_progress


def command(
    source: Source,
    prefix: Prefixes = None,
    dtype: Dtype = None,
    device: Annotated[str, typer.Option(help="Where to load, such as cpu or cuda:0.")] = "cpu",
    io: Annotated[str, typer.Option(help="auto, direct, buffered or mmap.")] = "auto",
    dequantize: Dequantize = False,
    quantize: Quantize = None,
    lora: Adapters = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Load a checkpoint, and report how fast that was and which I/O path it took."""
    given = LoadOptions(
        dtype=dtype,
        device=device,
        io=cast(Io, io),
        dequantize=dequantize,
        quantize=cast(Any, quantize),
        lora=parse_adapters(lora),
        progress=wants_progress(),
    )
    options = parse_options(prefix or None, given)
    started = time.perf_counter()
    with checkpoint.open(source, revision=revision) as opened:
        # Checks and downloads come first, and are reported apart, so that the rate is the load's.
        moves = opened._moves(options)
        results = Executor().run(moves, options)
    opened_at = time.perf_counter()
    count = len(collect(results))
    seconds = time.perf_counter() - opened_at

    size = sum(move.stored_bytes for move in moves)
    output_size, rate = sum(moves.sizes), size / seconds / 1e9
    if as_json:
        return show_json(
            {
                "tensors": count,
                "bytes": size,
                "output_bytes": output_size,
                "open_seconds": opened_at - started,
                "seconds": seconds,
                "gb_per_second": rate,
                "device": str(options.device),
                "io": options.tally.paths(),
            }
        )
    cast_to = f", {format_bytes(output_size)} once cast" if output_size != size else ""
    lazy = "; mapped pages are read when they are first used" if options.tally.mapped else ""
    return show_facts(
        [
            ("Loaded", f"{format_count(count, 'tensor')} onto {options.device}"),
            ("Size", f"{format_bytes(size)} ({size:,} bytes){cast_to}"),
            ("Time", f"{seconds:.3f} s, after {opened_at - started:.3f} s to open or fetch it"),
            ("Speed", f"{rate:.2f} GB/s"),
            ("I/O path", f"{options.tally}{lazy}"),
        ]
    )
