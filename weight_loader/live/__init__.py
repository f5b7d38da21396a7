"""Changes a live model: swaps adapters, always from a pristine base, and replaces that base."""

from .swapper import LoraSwapper

__all__ = ["LoraSwapper"]
