"""A fast, GPU-aware weight loader for LLM serving."""

from .catalog import TensorInfo
from .checkpoint import Checkpoint, load, open
from .engines.ckpt_database import CkptDatabase
from .errors import (
    AdapterError,
    CastOverflowWarning,
    CheckpointError,
    DeviceError,
    MismatchError,
    WeightLoaderError,
)
from .tokenizer import load_tokenizer

__version__ = "0.1.0"

__all__ = [
    "AdapterError",
    "CastOverflowWarning",
    "Checkpoint",
    "CheckpointError",
    "CkptDatabase",
    "DeviceError",
    "MismatchError",
    "TensorInfo",
    "WeightLoaderError",
    "load",
    "load_tokenizer",
    "open",
]
