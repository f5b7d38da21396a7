"""vLLM: `--load-format weight_loader`, and adapters and checkpoints changed while it serves.

start-up   plugin → loader (selection, coverage, prepacked) → serving
a change   routes or offline → serving → worker → serving → LoraSwapper, or reload (experts)
"""

from .offline import activate, active, update

__all__ = ["activate", "active", "update"]
