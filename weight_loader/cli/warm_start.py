"""weight-loader warm-start"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import format_names
from ..export.destination import OutputPath
from ..export.guard import Inputs, check_spared
from ..remap import warm_start
from ..remap.spec import read_spec
from ..sources import shown
from .arguments import AsJson, Dest, Force, Source
from .output import show_facts, show_json


def command(
    source: Source,
    dest: Dest,
    spec: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON with the features, tensors, fill and seed."),
    ] = None,
    old_tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer that SOURCE has. By default, the one in it.")
    ] = None,
    new_tokenizer: Annotated[
        str | None, typer.Option(help="Move the embedding and output rows to this one's pieces.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Carry trained values over to a model whose features or vocabulary changed."""
    if new_tokenizer is None and old_tokenizer is not None:
        raise ValueError("--old-tokenizer needs --new-tokenizer")
    if new_tokenizer is None and spec is None:
        raise ValueError("give --spec FILE, or --new-tokenizer, or both")
    given, paths = ({}, []) if spec is None else read_spec(spec)
    if (destination := OutputPath(dest, force)).is_local:
        check_spared(Path(destination.name), Inputs(paths))
    vocabulary = None if new_tokenizer is None else (old_tokenizer or source, new_tokenizer)
    try:
        report = warm_start(source, dest, overwrite=force, vocabulary=vocabulary, **given)
    except TypeError as error:  # here the arguments are the user's file
        raise ValueError(f"{spec}: {error}") from None
    if as_json:
        return show_json(vars(report))

    facts = [("Wrote", shown(dest))]
    for group, kept in report.kept.items():
        facts.append((group, f"{len(kept):,} kept"))
        for deed, names in (("added", report.added[group]), ("dropped", report.dropped[group])):
            facts.append(("", f"{len(names):,} {deed}{': ' if names else ''}{format_names(names)}"))
    return show_facts(facts + [(name, f"now {list(s)}") for name, s in report.shapes.items()])
