"""from_pretrained: our pipeline reads, casts and fuses, and transformers adopts the tensors.

loading → config → skeleton (where each tensor goes) → overlays, fusion → the pipeline
"""

from .loading import from_pretrained

__all__ = ["from_pretrained"]
