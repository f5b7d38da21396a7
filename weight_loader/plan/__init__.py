"""Pure: a catalog, destinations, deltas and options become a LoadPlan. Nothing here reads."""
