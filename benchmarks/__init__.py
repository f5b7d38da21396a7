"""Benchmarks of weight_loader beside its peers. Run one with `python -m benchmarks.NAME`."""
