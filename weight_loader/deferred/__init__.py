"""Hands an engine's own loading code placeholders, and runs its copies as one plan."""

from .weights import Deferred, deferring, watching

__all__ = ["Deferred", "deferring", "watching"]
