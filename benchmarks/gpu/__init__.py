"""The steps of `make gpu-check` that measure. Each prints Markdown as it goes."""
