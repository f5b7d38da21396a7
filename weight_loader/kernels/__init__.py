"""Casts and LoRA fusion on a GPU: a Triton kernel, its launcher and a torch reference for each."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch

_triton_failed = False


def try_triton(launch: Callable[[], None]) -> bool:
    """Runs `launch` if Triton works here. If not, the caller turns to the torch reference."""
    global _triton_failed
    if _triton_failed or find_spec("triton") is None:
        return False
    try:
        launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # it needs a C compiler, a writable cache and a GPU that it knows
        _triton_failed = True
        warnings.warn(
            f"Triton cannot run here, so torch will cast and fuse, more slowly: {error!r}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
