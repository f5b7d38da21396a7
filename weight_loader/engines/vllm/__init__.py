"""vLLM: `--load-format weight_loader`, and fused adapters swapped while it serves.

start-up   plugin → loader (settings, selection) → trace (pieces) → coverage, placement (prepacked)
a swap     routes (folder, admission) or `activate` → protocol → worker → rank → LoraSwapper
"""

from .offline import activate, active

__all__ = ["activate", "active"]
