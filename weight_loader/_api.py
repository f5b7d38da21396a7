"""The names that `weight_loader` exports."""

from .catalog import TensorInfo
from .checkpoint import Checkpoint, load, open
from .engines.ckpt_database import CkptDatabase
from .engines.transformers import from_pretrained
from .errors import (
    AdapterError,
    CastOverflowWarning,
    CheckpointError,
    DeviceError,
    MismatchError,
    WeightLoaderError,
)
from .export import convert, save
from .live import LoraSwapper
from .lora import Adapter, open_adapter
from .remap import warm_start
from .tokenizer import load_tokenizer

__all__ = [
    "Adapter",
    "AdapterError",
    "CastOverflowWarning",
    "Checkpoint",
    "CheckpointError",
    "CkptDatabase",
    "DeviceError",
    "LoraSwapper",
    "MismatchError",
    "TensorInfo",
    "WeightLoaderError",
    "convert",
    "from_pretrained",
    "load",
    "load_tokenizer",
    "open",
    "open_adapter",
    "save",
    "warm_start",
]
