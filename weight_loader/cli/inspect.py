"""weight-loader inspect"""

import math
from collections import Counter

from rich.text import Text

from .. import checkpoint
from ..catalog import TensorInfo
from ..dtypes import dtype_name
from ..errors import format_bytes
from ..pipeline.options import parse_options
from ..pipeline.selection import select
from .arguments import AsJson, Prefixes, Revision, Source
from .output import show, show_facts, show_json
from .tree import tree_lines

_LONGEST_VALUE = 2000


def command(
    source: Source, prefix: Prefixes = None, revision: Revision = None, as_json: AsJson = False
) -> None:
    """Show what a checkpoint or an adapter holds."""
    with checkpoint.open(source, revision=revision) as opened:
        infos = select(opened._catalog, parse_options(prefix or None))
    name, metadata = opened._catalog.name, opened.metadata
    files = list(dict.fromkeys(info.file for info in infos))
    size, elements = sum(info.nbytes for info in infos), sum(math.prod(i.shape) for i in infos)
    if as_json:
        totals = {"source": name, "files": files, "bytes": size, "parameters": elements}
        return show_json(totals | {"metadata": metadata, "tensors": list(map(_as_data, infos))})

    dtypes = Counter(dtype_name(info.dtype) for info in infos)
    facts: list[tuple[str, object]] = [
        ("Source", name),
        ("Files", f"{len(files):,}"),
        ("Tensors", f"{len(infos):,} ({', '.join(f'{n:,} {d}' for d, n in dtypes.most_common())})"),
        ("Parameters", f"{elements:,}"),
        ("Size", f"{format_bytes(size)} ({size:,} bytes)"),
    ]
    show_facts(facts)
    if metadata:
        show(Text("\nMetadata", "underline"))
        show_facts((key, _shortened(value)) for key, value in sorted(metadata.items()))
    return show(Text("\n").join([Text(), *tree_lines(infos)]))


def _as_data(info: TensorInfo) -> dict[str, object]:
    kind = {"dtype": dtype_name(info.dtype), "shape": info.shape}
    return {"name": info.name, **kind, "nbytes": info.nbytes, "file": info.file}


def _shortened(value: str) -> str:
    if len(value) <= _LONGEST_VALUE:
        return value
    return f"{value[:_LONGEST_VALUE]}... ({len(value):,} characters; --json gives all)"
