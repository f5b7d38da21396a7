"""Where a load goes: for each name, the boxes that are wanted and the view that each fills."""

from .held import Scope
from .target import Model, Target
from .ties import Ties

__all__ = ["Model", "Scope", "Target", "Ties"]
