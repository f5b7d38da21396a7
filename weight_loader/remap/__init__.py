"""Warm start: a copy of a checkpoint whose values follow their features or tokens."""

from .warm import warm_start

__all__ = ["warm_start"]
