"""The files that go with a model's weights: its configs, its tokenizer and its licence."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from ..errors import CheckpointError
from ..formats.checks import read_json
from ..formats.regions import Region
from ..lora.files import ADAPTER_CONFIG
from ..sources import Folder, Location
from . import sentence_transformers
from .contents import Sidecar
from .layout import ADAPTER

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|vocab)\.json"
    r"|(vocab|merges)\.txt|chat_template\.(json|jinja)|\w+\.(tiktoken|spm)"
    r"|(tokenizer|spiece|sentencepiece(\.bpe)?|spm)\.model(\.v\w+)?"
)

_CONFIGS = re.compile(
    r"((generation|(video_)?preprocessor|processor|quantize|quantization|hf_quant|quant)_)?config\.json"
    r"|(params|normalizer)\.json|recipe\.yaml|(LICEN[CS]E|NOTICE)(\.\w+)?"
)


def find(location: Location, stem: str) -> dict[str, Sidecar]:
    folder, names = location.folder, location.folder.names()
    if stem == ADAPTER:
        wanted = [name for name in names if name == ADAPTER_CONFIG]
    else:
        wanted = list(filter(_CONFIGS.fullmatch, names))
    sidecars: dict[str, Sidecar] = {name: folder.file(name) for name in wanted}
    sidecars |= tokenizer_of(folder, is_its_own=location.entry is None)
    sidecars |= sentence_transformers.find(folder)
    with suppress(CheckpointError):  # the weights get their usual name
        edit(sidecars, CONFIG, lambda config: config.pop("transformers_weights", None))
    # A config that names its own code is of no use without it. The code is copied, never run.
    code = [name for name in names if name.endswith(".py")]
    if code and (sentence_transformers.MODULES in sidecars or "auto_map" in read(sidecars, CONFIG)):
        sidecars |= {name: folder.file(name) for name in code}
    return sidecars


def tokenizer_of(folder: Folder, is_its_own: bool = True) -> dict[str, Sidecar]:
    """In a folder that may hold other things too, only the standard names count."""
    return {
        name: folder.file(name)
        for name in folder.names()
        if TOKENIZER.fullmatch(name) or (is_its_own and name.endswith(".model") and name[0] != ".")
    }


def with_tokenizer(
    sidecars: Mapping[str, Sidecar], new: Mapping[str, Sidecar]
) -> dict[str, Sidecar]:
    """None of the old tokenizer's files stays, since each holds some of its ids."""
    old = {name for name in sidecars if TOKENIZER.fullmatch(name) or name.endswith(".model")}
    return {name: sidecar for name, sidecar in sidecars.items() if name not in old} | dict(new)


def read(sidecars: Mapping[str, Sidecar], name: str) -> dict[str, Any]:
    sidecar = sidecars.get(name, b"{}")
    return dict(json.loads(sidecar)) if isinstance(sidecar, bytes) else read_json(sidecar)


def edit(sidecars: dict[str, Sidecar], name: str, change: Callable[[dict[str, Any]], Any]) -> None:
    """A file that is absent stays absent, and one that does not change keeps its bytes."""
    if name in sidecars:
        old = read(sidecars, name)
        change(new := deepcopy(old))
        if new != old:
            sidecars[name] = (json.dumps(new, indent=2) + "\n").encode()


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, and those of its parts, such as text_config."""
    yield config
    for key, value in config.items():
        is_part = key.endswith("_config") or key in ("encoder", "decoder")
        if is_part and isinstance(value, dict) and not key.startswith(("quant", "compression")):
            yield from sections(value)


def chunks(name: str, sidecar: Sidecar) -> Iterable[bytes]:
    """Its content. JSON becomes UTF-8, the only encoding that transformers reads."""
    if isinstance(sidecar, bytes):
        return [sidecar]
    whole = Region.whole(sidecar.prepare())
    if not name.endswith(".json"):
        return whole.pieces()
    data = bytes(whole.read())
    with suppress(UnicodeError):  # what is not text is copied as it is
        data = data.decode(json.detect_encoding(data)).encode()
    return [data]
