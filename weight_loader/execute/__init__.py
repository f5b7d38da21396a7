"""Runs plans. The CPU and CUDA are native; any other device gets a copy from the CPU."""

from .executor import Executor

__all__ = ["Executor"]
