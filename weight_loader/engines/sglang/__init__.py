"""SGLang: `--load-format weight_loader`, and adapters and checkpoints changed while it serves.

start-up   plugin → loader → serving
a change   routes or offline → front → serving → scheduler → serving → LoraSwapper
"""

from .offline import activate, active, update

__all__ = ["activate", "active", "update"]
