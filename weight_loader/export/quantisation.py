"""Brings a config into line with weights that were decoded or quantised on their way out."""

import warnings
from dataclasses import replace
from typing import Any

from ..encoding import TARGETS, Recoded
from ..errors import format_names
from ..layouts import CONFIG_FILES, CONFIG_KEYS, comfy
from ..plan.moves import Move
from . import sidecars
from .contents import OutputCheckpoint


def follow_encoding(contents: OutputCheckpoint) -> OutputCheckpoint:
    options = contents.options
    if not (options.dequantize or options.quantize):
        return contents
    stale = (*CONFIG_FILES, "quantization_config.json")
    files = {name: file for name, file in contents.sidecars.items() if name not in stale}
    moves = [entry.move for entry in contents.entries]

    def change(config: dict[str, Any]) -> None:
        for section in sidecars.sections(config):
            for key in CONFIG_KEYS:
                section.pop(key, None)
        if options.quantize:
            config["quantization_config"] = describe(options.quantize, moves)

    sidecars.edit(files, sidecars.CONFIG, change)
    metadata = {key: value for key, value in contents.metadata.items() if key != comfy.METADATA}
    return replace(contents, sidecars=files, metadata=metadata)


def _is_quantised(move: Move) -> bool:
    return isinstance(layout := move.info._layout, Recoded) and layout.result is not None


def describe(target: str, moves: list[Move]) -> dict[str, Any]:
    """The `quantization_config` of what these moves make."""
    plain = [move.name for move in moves if len(move.shape) > 1 and not _is_quantised(move)]
    # A head that is tied to the embeddings is not stored, but is a linear layer all the same.
    spared = list(dict.fromkeys(["lm_head", *(name.rpartition(".")[0] or name for name in plain)]))
    if target == "fp8-block":
        _warn_of_edges(moves)
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(TARGETS[target].block),
            "modules_to_not_convert": spared,
        }
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**floats, "strategy": "channel", "dynamic": False},
        "input_activations": {**floats, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": spared,
    }


def _warn_of_edges(moves: list[Move]) -> None:
    size = TARGETS["fp8-block"].block[0]
    codes = [move for move in moves if _is_quantised(move) and move.dtype.itemsize == 1]
    if odd := [move.name for move in codes if any(n % size and n > size for n in move.shape)]:
        warnings.warn(
            f"{size} does not divide the shape of {format_names(odd, 3)}, so their last blocks are "
            "partial. The layout allows that, but transformers misreads or refuses it on a CPU. "
            'quantize="fp8" suits every shape.',
            stacklevel=2,
        )
