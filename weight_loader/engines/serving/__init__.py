"""What every engine's server shares: the routes, the drain, and changes across ranks.

routes (folders) → control (admission, metrics) → protocol → the engine's own workers (comparison)
"""
