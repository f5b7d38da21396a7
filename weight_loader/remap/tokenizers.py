"""A tokenizer's pieces by id, from a tokenizer.json or a SentencePiece model."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..catalog import File
from ..errors import CheckpointError, import_extra, quote
from ..export import sidecars
from ..export.contents import Sidecar
from ..formats.checks import corrupt, parsing, read_json, read_start
from ..sources import Location, Source, resolve
from ..tokenizer import _model_file, _model_files, _processor, _read

_JSON, _MODEL = "tokenizer.json", "tokenizer.model"
_CONFIG, _SPECIAL, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_WEIGHTS = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".keras", ".h5")
_ROLES = ("bos", "eos", "pad", "unk")
_MOST_IDS = 50_000_000


@dataclass(frozen=True)
class Tokenizer:
    name: str
    pieces: list[str | None]  # None for an id that is not used
    roles: dict[str, int]  # the ids of "bos", "eos" and so on, where it says
    sidecars: dict[str, Sidecar]  # its files, under the names that they have beside a model
    model_type: str | None  # of the model that it came with

    def sidecars_for(self, model_type: str | None) -> dict[str, Sidecar]:
        """A tokenizer that names no class gets that of its model, with the class's special tokens.

        Beside another kind of model it would get the wrong ones, so there they are spelt out.
        """
        config = sidecars.read(self.sidecars, _CONFIG)
        is_at_home = self.model_type in (None, model_type)
        if is_at_home or config.get("tokenizer_class") or _JSON not in self.sidecars:
            return self.sidecars
        tokens = {f"{role}_token": self.pieces[number] for role, number in self.roles.items()}
        config = tokens | config | {"tokenizer_class": "PreTrainedTokenizerFast"}
        return self.sidecars | {_CONFIG: (json.dumps(config, indent=2) + "\n").encode()}


def read_tokenizer(source: Source, advice: str) -> Tokenizer:
    """A file, or a folder or hub id. There, tokenizer.json comes first: it has the added tokens."""
    location = resolve(source)
    if (location.entry or "").endswith(_WEIGHTS):  # a checkpoint's tokenizer is beside it
        location = Location(location.folder)
    folder, entry = location.folder, location.entry
    if entry is None and _JSON in folder.names():
        entry = _JSON
    if entry is None and not _model_files(folder):
        raise CheckpointError(f"{folder.name} has no {_JSON} or SentencePiece model. {advice}")
    file = folder.file(entry) if entry else _model_file(folder, None)
    is_json = (entry or "").endswith(".json") or read_start(file).startswith(b"{")

    if location.entry is None:
        files = sidecars.tokenizer_of(folder)
    elif sidecars.TOKENIZER.fullmatch(location.entry):
        # Another vocabulary beside the named one may be stale, so only the settings come along.
        settings = (_CONFIG, _SPECIAL, _ADDED, "chat_template.jinja")
        files = {name: folder.file(name) for name in folder.names() if name in settings}
        files[location.entry] = file
    else:
        files = {_JSON if is_json else _MODEL: file}

    config = sidecars.read(files, _SPECIAL) | sidecars.read(files, _CONFIG)
    pairs, roles = (_from_json(file), {}) if is_json else _from_sentencepiece(file)
    with parsing(file, "the added tokens beside it are not valid"):
        added = [(number, piece) for piece, number in sidecars.read(files, _ADDED).items()]
        added += [(int(n), t["content"]) for n, t in config.get("added_tokens_decoder", {}).items()]
    pieces = _by_id(file, [*pairs, *added])
    # Older models, such as GPT-2, give the roles only in the model's own config.
    has_model = location.entry is None and sidecars.CONFIG in folder.names()
    model = read_json(folder.file(sidecars.CONFIG)) if has_model else {}
    for role in _ROLES:
        if type(number := model.get(f"{role}_token_id")) is int and 0 <= number < len(pieces):
            roles.setdefault(role, number)
        token = config.get(f"{role}_token")
        piece = token.get("content") if isinstance(token, dict) else token
        if piece is not None and piece in pieces:
            roles[role] = pieces.index(piece)
    return Tokenizer(file.name, pieces, roles, files, model.get("model_type"))


def _from_json(file: File) -> list[tuple[int, str]]:
    fields = read_json(file)
    model = fields.get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(vocabulary, dict | list):
        raise CheckpointError(
            f"{file.name} is not a tokenizer.json: it has no model.vocab. Name the tokenizer's "
            "folder, its tokenizer.json, or its SentencePiece model."
        )
    with parsing(file, "its vocabulary is not valid"):
        if isinstance(vocabulary, Mapping):
            pairs = [(number, piece) for piece, number in vocabulary.items()]
        else:  # Unigram
            pairs = [(number, piece) for number, (piece, _) in enumerate(vocabulary)]
        return pairs + [(t["id"], t["content"]) for t in fields.get("added_tokens") or ()]


def _from_sentencepiece(file: File) -> tuple[list[tuple[int, str]], dict[str, int]]:
    if file.name.endswith("sentencepiece.bpe.model"):
        raise CheckpointError(
            f"{file.name} is from fairseq, whose models number the pieces otherwise than that file "
            "does. Give the tokenizer.json."
        )
    import_extra("sentencepiece", "tokenizer", "Reading a SentencePiece model")
    processor: Any = _processor(_read(file))
    pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
    roles = {role: getattr(processor, f"{role}_id")() for role in _ROLES}
    return list(enumerate(pieces)), {role: n for role, n in roles.items() if n >= 0}


def _by_id(file: File, pairs: Iterable[tuple[Any, Any]]) -> list[str | None]:
    found: dict[int, str] = {}
    for number, piece in pairs:
        if not (type(number) is int and 0 <= number < _MOST_IDS and isinstance(piece, str)):
            raise corrupt(file, f"its piece {quote(str(piece))} has the id {quote(str(number))}")
        if found.setdefault(number, piece) != piece:
            raise CheckpointError(
                f"{file.name} and its added tokens give the id {number} to both "
                f"{quote(found[number])} and {quote(piece)}. Save the tokenizer again."
            )
    return [found.get(number) for number in range(max(found, default=-1) + 1)]
