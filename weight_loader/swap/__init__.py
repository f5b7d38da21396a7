"""Swaps fused adapters on a live model, always from a pristine copy of the base."""

from .swapper import LoraSwapper

__all__ = ["LoraSwapper"]
