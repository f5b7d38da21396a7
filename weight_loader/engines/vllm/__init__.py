"""vLLM: `--load-format weight_loader`, and adapters and checkpoints changed while it serves.

start-up   plugin → loader (settings, selection) → trace (pieces) → coverage, placement (prepacked)
a swap     routes or `activate` → serving → worker → rank → LoraSwapper
an update  routes or `update` → serving → worker → updates → LoraSwapper, or vLLM's own reload
"""

from .offline import activate, active, update

__all__ = ["activate", "active", "update"]
