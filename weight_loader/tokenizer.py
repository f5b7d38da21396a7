"""SentencePiece tokenizers, from a file, a checkpoint, a URL or a registered model name."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .catalog import File
from .errors import CheckpointError, format_bytes, format_names, import_extra, quote
from .sources import Folder, Source, is_url, open_url, read_bytes, resolve, shown
from .varints import read_varint

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

__all__ = ["get_tokenizer_name", "load_model_proto", "load_tokenizer", "register"]

_MOST_BYTES = 256_000_000
_USUAL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PIECE_FIELD = 0x0A  # protobuf's key for field 1 with a length, which is ModelProto.pieces


@dataclass(frozen=True)
class _Model:
    """A model's bytes. Equal bytes share one processor, so a rewritten file is never stale."""

    sha256: str
    data: bytes = field(compare=False, repr=False)
    name: str = field(compare=False)


_tokenizers: dict[str, tuple[str, str]] = {}  # name → URL, SHA-256
_tokenizer_of: dict[str, str] = {}  # model name → tokenizer name
_fetched: dict[tuple[str, str | None], _Model] = {}  # what came over a network


def register(name: str, url: str, sha256: str, model_names: str | Iterable[str] = ()) -> None:
    """Makes `name`, and each of `model_names`, stand for the tokenizer at `url` in this process."""
    models = [model_names] if isinstance(model_names, str) else list(model_names)
    if not all(isinstance(text, str) for text in (name, url, sha256, *models)):
        raise TypeError("a tokenizer's name, URL, sha256 and model names are each a str")
    if not is_url(url):
        raise ValueError(
            f"the tokenizer {name!r} needs a URL, such as https://host/tokenizer.model"
        )
    entry = url, _digest(sha256)
    if _tokenizers.get(name, entry)[1] != entry[1]:
        raise ValueError(f"{name!r} is already registered with another sha256; choose another name")
    for model in (name, *models):
        if _tokenizer_of.get(model, name) != name:
            raise ValueError(f"{model!r} already stands for the tokenizer {_tokenizer_of[model]!r}")
    _tokenizers[name] = entry
    _tokenizer_of.update(dict.fromkeys((name, *models), name))


def get_tokenizer_name(model_name: str) -> str:
    """The name of the registered tokenizer that a model uses."""
    if model_name not in _tokenizer_of:
        raise ValueError(f"no tokenizer is registered for {shown(model_name)!r}. {_known()}")
    return _tokenizer_of[model_name]


def load_tokenizer(
    source_or_model_name: Source, sha256: str | None = None
) -> "SentencePieceProcessor":
    """Loads a .model file, the one in a folder or hub model, a URL, or a registered name.

    A checkpoint's .safetensors file or index stands for the tokenizer beside it.
    A URL needs its `sha256`. The processor is shared by all who load the same model.
    """
    import_extra("sentencepiece", "tokenizer", "Loading a tokenizer")
    return _processor(_find(source_or_model_name, sha256))


def load_model_proto(source_or_model_name: Source, sha256: str | None = None) -> Any:
    """Takes what `load_tokenizer` takes, and returns the model's shared `ModelProto`."""
    messages = import_extra("sentencepiece.sentencepiece_model_pb2", "tokenizer", "A model's proto")
    return _proto(messages.ModelProto, _find(source_or_model_name, sha256))


@lru_cache(maxsize=32)
def _processor(model: _Model) -> "SentencePieceProcessor":
    from sentencepiece import SentencePieceProcessor

    _count_pieces(model)
    try:
        return SentencePieceProcessor(model_proto=model.data)
    except (RuntimeError, OSError, ValueError) as error:
        if "ParseFromArray" in str(error):
            raise _not_a_model(model) from None
        raise CheckpointError(
            f"sentencepiece refuses {model.name}: {quote(str(error))}. Use the model's "
            "tokenizer.json, or read its pieces with load_model_proto."
        ) from None


@lru_cache(maxsize=32)
def _proto(kind: Any, model: _Model) -> Any:
    """Not checked by sentencepiece, which refuses a NUL piece, as InternLM2 has."""
    _count_pieces(model)
    try:
        proto = kind.FromString(model.data)
    except import_extra("google.protobuf.message", "tokenizer", "A model's proto").DecodeError:
        raise _not_a_model(model) from None
    # protobuf alone takes much that is no model.
    if not any(piece.type == piece.UNKNOWN for piece in proto.pieces):
        raise _not_a_model(model)
    return proto


def _piece_count(folder: Folder) -> int | None:
    """For `verify`: the size of the vocabulary of a folder's SentencePiece model, if it has one."""
    if len(names := _model_files(folder)) != 1:
        return None
    model = _read(folder.file(names[0]))
    # Llama 3's tokenizer.model is a tiktoken file, which is no fault.
    usual = names[0] in _USUAL_FILES
    return _count_pieces(model) if usual and not _is_tiktoken(model) else _try_count(model)


def _find(source: Source, sha256: str | None) -> _Model:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a str or a Path, not {type(source).__name__}")
    digest, text = None if sha256 is None else _digest(sha256), os.fsdecode(source)
    if isinstance(source, str) and source in _tokenizer_of:
        text, registered = _tokenizers[_tokenizer_of[source]]
        if digest not in (None, registered):
            raise ValueError(f"{source!r} is registered with sha256 {registered}, not {digest}")
        digest = registered
    if is_url(text) and not text.startswith("hf://"):
        if digest is None:
            raise ValueError(f"{shown(text)} is a URL, so pass the file's sha256= as well")
        if (text, digest) not in _fetched:
            _fetched[text, digest] = _download(text, digest)
        return _fetched[text, digest]
    if isinstance(source, str) and (text, digest) in _fetched and not os.path.lexists(text):
        return _fetched[text, digest]
    try:
        location = resolve(source)
    except CheckpointError as error:
        raise CheckpointError(f"{error} Nor is it a registered name. {_known()}") from None
    model = _checked(_read(_model_file(location.folder, location.entry)), digest)
    if location.folder.remote:
        _fetched[text, digest] = model
    return model


def _model_files(folder: Folder) -> list[str]:
    names = [name for name in folder.names() if name.endswith(".model") and name[0] != "."]
    return [name for name in _USUAL_FILES if name in names][:1] or names


def _model_file(folder: Folder, entry: str | None) -> File:
    # Beside a checkpoint's own file, the tokenizer is a neighbour.
    if entry is not None and not entry.endswith((".safetensors", ".index.json")):
        return folder.file(entry)
    if not (names := _model_files(folder)):
        raise CheckpointError(
            f"{folder.name} has no SentencePiece model, such as tokenizer.model or spiece.model. "
            "A tokenizer.json is read by the tokenizers package."
        )
    if len(names) > 1:
        raise CheckpointError(f"{folder.name} holds {format_names(names)}. Name the one you want.")
    return folder.file(names[0])


def _read(file: File) -> _Model:
    if file.size > _MOST_BYTES:
        raise CheckpointError(
            f"{file.name} is over {format_bytes(_MOST_BYTES)}, too large for a SentencePiece "
            "model. Check that it is the tokenizer's file."
        )
    return _model(bytes(read_bytes(file, 0, file.size)), file.name)


def _model(data: bytes, name: str) -> _Model:
    return _Model(hashlib.sha256(data).hexdigest(), data, name)


def _checked(model: _Model, digest: str | None) -> _Model:
    if digest not in (None, model.sha256):
        raise CheckpointError(
            f"{model.name} has the SHA-256 hash {model.sha256}, not the expected {digest}. It is "
            "corrupt or another file; check the source and sha256."
        )
    return model


def _download(url: str, digest: str) -> _Model:
    platformdirs = import_extra("platformdirs", "tokenizer", "Fetching a tokenizer")
    entry = Path(platformdirs.user_cache_dir("weight-loader"), "tokenizers", f"{digest}.model")
    with suppress(OSError):
        if (model := _model(entry.read_bytes(), shown(url))).sha256 == digest:
            return model
    model = _checked(_read(open_url(url, _MOST_BYTES)), digest)
    with suppress(OSError):  # a cache that cannot be written only costs the next process a fetch
        _store(entry, model.data)
    return model


def _store(entry: Path, data: bytes) -> None:
    """By a rename, so that no reader sees a part. Racing writers all write the same bytes."""
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=entry.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(draft, entry)
    finally:
        Path(draft).unlink(missing_ok=True)


def _count_pieces(model: _Model) -> int:
    if (count := _try_count(model)) is None:
        raise _not_a_model(model)
    return count


def _try_count(model: _Model) -> int | None:
    """Walks the message's top level, so that `verify` needs neither sentencepiece nor protobuf.

    The trainer's settings follow the pieces. Without them the file was cut between two pieces,
    which sentencepiece would take for a model with a smaller vocabulary.
    """
    try:
        keys = list(_field_keys(model.data))
    except (IndexError, ValueError):
        return None
    count = keys.count(_PIECE_FIELD)
    return count if 0 < count < len(keys) else None


def _field_keys(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        key, at = read_varint(data, at)
        value, at = read_varint(data, at)
        at += value if key & 7 == 2 else 0
        if key & 7 not in (0, 2) or at > len(data):
            raise ValueError
        yield key


def _is_tiktoken(model: _Model) -> bool:
    return bool(re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", model.data))


def _not_a_model(model: _Model) -> CheckpointError:
    if model.data.startswith(b"version https://git-lfs"):
        cause = "it is a Git LFS pointer. Run `git lfs pull` in its repository"
    elif _is_tiktoken(model):
        cause = "it is a tiktoken vocabulary, which the tiktoken package reads"
    else:
        cause = "it is corrupt, cut short or another kind of file. Fetch it again"
    return CheckpointError(f"{model.name} is not a SentencePiece model: {cause}.")


def _digest(sha256: str) -> str:
    if not isinstance(sha256, str):
        raise TypeError(f"sha256 is a str, not {type(sha256).__name__}")
    if not _SHA256.fullmatch(digest := sha256.lower().removeprefix("sha256:")):
        raise ValueError(f"sha256 is 64 hexadecimal digits, not {sha256!r}")
    return digest


def _known() -> str:
    return f"The registered names are {format_names(sorted(_tokenizer_of), 50)}."


register(
    "google/gemma",
    "https://raw.githubusercontent.com/google/gemma_pytorch/"
    "33b652c465537c6158f9a472ea5700e5e770ad3f/tokenizer/tokenizer.model",
    "61a7b147390c64585d6c3543dd6fc636906c9af3865a5548f27f31aee1d4c8e2",
    [
        f"gemini-{model}{version}"
        for model in ("1.0-pro", "1.5-pro", "1.5-flash")
        for version in ("", "-001", "-002")
    ],
)
