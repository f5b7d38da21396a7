"""A change of tokenizer: which tensors follow the vocabulary, and which ids in the configs."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..catalog import Catalog
from ..errors import MismatchError, WeightLoaderError, format_names, quote
from ..export import sidecars
from ..export.contents import Sidecar
from ..sources import Source
from .features import Group, match
from .tokenizers import Tokenizer, read_tokenizer

GROUP = "vocabulary"

# An embedding, an output layer, or a tensor of one.
_FOLLOWS = re.compile(
    r"(.*[./])?(embed_tokens(_per_layer)?|wte|word_embeddings?|shared|embed_in|embed_out|embed"
    r"|tok_embeddings|token_embeddings?|embeddings?|lm_head(\.decoder)?|predictions(\.decoder)?"
    r"|output|output_layer|output_projection|proj_out|vocab_projector|decoder|head)"
    r"[./](weight|bias|weight_scale)|(.*\.)?final_logits_bias"
)
_IDS = re.compile(r".*_token_(id|ids|index)|(begin_)?suppress_tokens|bad_words_ids")


@dataclass(frozen=True)
class Vocabulary:
    old: Tokenizer
    new: Tokenizer
    group: Group
    axes: dict[str, int]  # of the tensors that were found to follow it

    def carry(self, files: Mapping[str, Sidecar]) -> dict[str, Sidecar]:
        model_type = sidecars.read(files, sidecars.CONFIG).get("model_type")
        carried = sidecars.with_tokenizer(files, self.new.sidecars_for(model_type))
        places = {old: new for new, old in enumerate(self.group.origins.tolist()) if old >= 0}

        def update(config: dict[str, Any]) -> None:
            for section in sidecars.sections(config):
                size = section.get("vocab_size")
                # A part with a size of its own, such as an audio codebook, is another vocabulary.
                if size is None or size in (self.group.old_size, len(self.old.pieces)):
                    self._update(section, places)

        for name in (sidecars.CONFIG, sidecars.GENERATION_CONFIG, "params.json"):
            sidecars.edit(carried, name, update)
        return carried

    def _update(self, section: dict[str, Any], places: Mapping[int, int]) -> None:
        if "vocab_size" in section:
            section["vocab_size"] = len(self.new.pieces)
        for key in filter(_IDS.fullmatch, section):
            section[key] = self._moved(key, section[key], places)
        for pair in section.get("forced_decoder_ids") or ():
            if isinstance(pair, list) and len(pair) == 2:
                pair[1] = self._moved("forced_decoder_ids", pair[1], places)

    def _moved(self, key: str, value: Any, places: Mapping[int, int]) -> Any:
        if isinstance(value, list):
            moved = [self._moved(key, each, places) for each in value]
            if key == "bad_words_ids" and not any(isinstance(each, list) for each in value):
                return None if None in moved else moved  # a part of a word is another word
            return [
                each for n, each in enumerate(moved) if each is not None and each not in moved[:n]
            ]
        if type(value) is not int or value < 0:
            return value
        if value in places:
            return places[value]
        if (by_role := self.new.roles.get(key.removesuffix("_token_id"))) is not None:
            return by_role
        piece = self.old.pieces[value] if value < len(self.old.pieces) else None
        warnings.warn(
            f"The config's {key} has the id {value} ({quote(piece or 'no piece')}), which "
            f"{self.new.name} lacks. It is left out; set another if the model needs one.",
            stacklevel=2,
        )
        return None


def plan_vocabulary(
    old: Tokenizer,
    new: Tokenizer,
    catalog: Catalog,
    config: dict[str, Any],
    named: Mapping[str, Mapping[int, str]],
) -> Vocabulary:
    """`named` is the caller's own choice of tensors, which is left as it is."""
    shapes = {name: info.shape for name, info in catalog.tensors.items()}
    likely = {
        name: 1 if name.endswith("final_logits_bias") else 0
        for name in filter(_FOLLOWS.fullmatch, shapes)
    }
    likely = {name: axis for name, axis in likely.items() if axis < len(shapes[name])}
    given = [shapes[n][axis] for n in named for axis, group in named[n].items() if group == GROUP]
    lengths = given or [shapes[name][axis] for name, axis in likely.items()]
    if not lengths:
        raise MismatchError(
            f"No tensor of {catalog.name} is named like an embedding. Say which follow the "
            f'vocabulary, as in tensors={{"name": {{0: "{GROUP}"}}}}.'
        )
    stated = [section.get("vocab_size") for section in sidecars.sections(config)]
    rows = max([length for length in lengths if length in stated] or lengths)
    _check_size(old, rows, catalog)

    axes = {n: axis for n, axis in likely.items() if shapes[n][axis] == rows and n not in named}
    if others := [n for n in shapes if rows in shapes[n] and n not in axes and n not in named]:
        warnings.warn(
            f"{format_names(others)} also have an axis of {rows:,}, and are copied as they are. If "
            f'one follows the vocabulary, say so, as in tensors={{"name": {{0: "{GROUP}"}}}}.',
            stacklevel=2,
        )
    padded = [*old.pieces, *[None] * (rows - len(old.pieces))]
    return Vocabulary(old, new, match(GROUP, padded, new.pieces), axes)


def warn_of_other_tokenizer(source: Source, old: Tokenizer) -> None:
    try:
        own = read_tokenizer(source, "")
    except WeightLoaderError:  # which is the usual reason to name another
        return
    if own.pieces != old.pieces:
        warnings.warn(
            f"The old tokenizer {old.name} has other pieces than the model's own, {own.name}. "
            "Unless the model was trained with it, every row goes to a wrong place. Check that the "
            "old and the new one are not swapped.",
            stacklevel=3,
        )


def _check_size(old: Tokenizer, rows: int, catalog: Catalog) -> None:
    """Embeddings are padded to a round size. Far more rows than that mean another tokenizer."""
    count = len(old.pieces)
    if not count <= rows <= count + max(1024, count // 10):
        raise MismatchError(
            f"The embedding of {catalog.name} has {rows:,} rows, but the old tokenizer {old.name} "
            f"has {count:,} pieces. Give the tokenizer that the model was trained with."
        )
