"""Adapters: each dialect is read into one form, bound to a base's names, and mixed into deltas.

files → keys (config) → adapter → binding (base, orientation, restacking) → mixing → Delta
"""

from .adapter import Adapter
from .files import is_adapter, open_adapter, open_mix

__all__ = ["Adapter", "is_adapter", "open_adapter", "open_mix"]
