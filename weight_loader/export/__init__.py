"""Writing checkpoints. Tensors come from the pipeline one by one; output appears all at once."""

from .conversion import convert
from .saving import save

__all__ = ["convert", "save"]
