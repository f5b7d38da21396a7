"""Writing checkpoints. Tensors come from the pipeline one by one; output appears all at once.

saving, conversion, warm (features, vocabulary, remap) → contents → writing → destination
"""

from .conversion import convert
from .saving import save
from .warm import warm_start

__all__ = ["convert", "save", "warm_start"]
