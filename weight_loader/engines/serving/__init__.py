"""What the serving engines share: the start, the routes, the drain, and changes across ranks.

start-up   settings → loading → parameters → coverage, placement
a change   routes (folders) → control (admission, metrics) → protocol → the engine's own calls
on a rank  steps → rank (a swap) or updates (comparison) → LoraSwapper, or the engine's reload
"""
