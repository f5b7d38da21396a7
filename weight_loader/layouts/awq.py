"""AWQ's "gemm" layout: int4 stored [in, out], packed along the outputs in an order of its own."""

from collections.abc import Iterator

from ..encoding import WHOLE, Element, Encoded, Encoding
from ..errors import quote
from .gptq import transposed_integers
from .tensors import Config, Tensors, Unsupported, count, describe, ending, matrix_shape

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def find(config: Config, tensors: Tensors) -> Iterator[Encoded]:
    form = str(config.get("version") or config.get("format") or "gemm").lower()
    bits = config.get("bits", config.get("w_bit", 4))
    if form != "gemm" or bits != 4 or "llm" in str(config.get("backend")):
        raise Unsupported(f"AWQ in the layout {quote(form)}, of {quote(str(bits))} bits")
    size = config.get("group_size", config.get("q_group_size", 128))
    block = 1, WHOLE if size == -1 else count(size, "group_size")
    title = f"AWQ int4 {describe(block)}"
    encoding = Encoding(title, Element("unsigned", 4), block, packed_axis=0, order=_ORDER)
    for module, codes in ending(tensors, "qweight"):
        columns, words = matrix_shape(codes)[-2:]
        stack = 1, words * 8, columns
        components = transposed_integers(encoding, tensors, module, stack)
        yield Encoded(module + "weight", stack[1:], encoding, components)
