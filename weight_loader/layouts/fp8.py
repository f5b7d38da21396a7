"""quant_method "fp8": DeepSeek's and Qwen's blocks, or one scale for each tensor."""

from collections.abc import Iterator
from contextlib import suppress

from ..encoding import FP8, WHOLE, Encoded, Encoding, Pair
from ..errors import CheckpointError
from .tensors import (
    Config,
    Tensors,
    block_of,
    describe,
    matrix_shape,
    present,
    required,
    scaled,
)


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    size = config.get("weight_block_size")
    block = (WHOLE, WHOLE) if size is None else block_of(size, "weight_block_size")
    for name, codes in tensors.items():
        if codes.dtype in FP8 and len(codes.shape) > 1:
            # What it is called varies, and it is multiplied by under every name.
            choices = [name + "_scale_inv", name + "_scale"]
            choices += [name.removesuffix("weight") + "scale"] * name.endswith("weight")
            scales = next((choice for choice in choices if choice in tensors), choices[0])
            yield _weight(tensors, name, scales, block, config.get("scale_fmt") == "ue8m0")


def find_unconfigured(tensors: Tensors) -> Iterator[Encoded]:
    """With no config, as in a dict of tensors: the forms that their shapes leave in no doubt."""
    forms = ("_scale_inv", (128, 128)), ("_scale", (1, WHOLE)), ("_scale", (WHOLE, WHOLE))
    for name, codes in tensors.items():
        for suffix, block in forms if codes.dtype in FP8 else ():
            with suppress(CheckpointError):
                if name + suffix in tensors:
                    yield _weight(tensors, name, name + suffix, block, False)
                    break


def _weight(tensors: Tensors, name: str, scales: str, block: Pair, powers_of_two: bool) -> Encoded:
    codes = tensors[name]
    title = f"FP8 {describe(block)}"
    encoding = Encoding(title, FP8[codes.dtype], block, powers_of_two=powers_of_two)
    module = name.removesuffix("weight") if name.endswith("weight") else name + "_"
    spent = present(tensors, module, "input_scale", "activation_scale")
    found = required(tensors, scales, codes)
    return scaled(name, matrix_shape(codes), encoding, codes, found, spent)
