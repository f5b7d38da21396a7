"""One module for each engine, and that engine's conventions."""
