"""Printing. Names and metadata come from files, so they are text: never markup or control codes."""

import json
import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.text import Text

# The library's messages advise in terms of its arguments.
_REMEDIES = {
    "Leave it out with names= or prefix=": "Select the rest with --prefix",
    "; to convert certain tensors to anything else, pass a function": "",
    "larger max_shard_size": "larger --max-shard-size",
    " with prefix= or stream()": " with --prefix",
    " with prefix=": " with --prefix",
    " go through it with stream(),": "",
    ' with io="mmap"': " with --io mmap",
    " with revision=": " with --revision",
    'Use device="cpu"': "Use --device cpu",
    " (overwrite=True)": "",
    " (the first of vocabulary=)": "",
    ", or raise timeout and retries in storage_options": "",
    " pass overwrite=True": " pass --force",
    " dequantize=True": " --dequantize",
    ' quantize="fp8"': " --quantize fp8",
    " quantize= ": " --quantize ",
    " with quantize=.": " with --quantize.",
    " lora= ": " --lora ",
}


def plain(value: object, style: str = "") -> Text:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return Text(text.encode(encoding, "backslashreplace").decode(encoding), style)


def show(renderable: RenderableType) -> None:
    # Into a pipe, lines stay whole, so that they can be searched.
    Console(width=None if sys.stdout.isatty() else 1_000_000).print(renderable)


def show_facts(facts: Iterable[tuple[str, object]]) -> None:
    rows = [(plain(label, "bold"), plain(value)) for label, value in facts]
    width = min(40, max((len(label) for label, _ in rows), default=0))
    for label, value in rows:
        show(Text.assemble(label, " " * max(2, width + 2 - len(label)), value))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def with_flags(message: str) -> str:
    for in_python, here in _REMEDIES.items():
        message = message.replace(in_python, here)
    return message


def complain(kind: str, message: str) -> None:
    label = Text(f"{kind}: ", "bold red" if kind == "error" else "bold yellow")
    Console(stderr=True, soft_wrap=True).print(Text.assemble(label, plain(with_flags(message))))


def wants_progress() -> bool:
    return sys.stderr.isatty()
