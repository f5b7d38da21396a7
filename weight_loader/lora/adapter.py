"""An adapter in memory, in one form for every dialect. It is not yet bound to any model."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .config import PeftConfig

_SAMPLED = 256  # elements of each factor


@dataclass(frozen=True, eq=False)
class Factors:
    """One module's factors, in fp32, shaped as they were saved."""

    module: str
    down: torch.Tensor
    up: torch.Tensor
    config: PeftConfig | None
    alpha: float | None = None  # the file's own, which wins over the config's
    bias: torch.Tensor | None = None
    magnitude: torch.Tensor | None = None
    is_embedding: bool = False
    # PEFT nests a wrapper for each parameter that it adapts in one module; the deepest came first.
    depth: int = 0
    keys: tuple[str, ...] = ()  # of its tensors in the file

    def scale(self, name: str) -> float:
        """`name` is the module's, or the parameter's where one was targeted."""
        if self.alpha is not None:
            return self.alpha / len(self.down)
        return 1.0 if self.config is None else self.config.scale_of(name)


@dataclass(frozen=True, eq=False)
class Replacement:
    module: str
    leaf: str  # "weight", "bias" and so on
    values: torch.Tensor
    # PEFT loads it into the base's own tensor, not into a copy, so it reaches the tied names too.
    in_place: bool


@dataclass(frozen=True, eq=False)
class Difference:
    """Values that are added to a whole tensor, as extracted adapters have for norms and biases."""

    module: str
    leaf: str
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class TokenRows:
    module: str
    indices: torch.Tensor
    values: torch.Tensor


@dataclass(frozen=True, eq=False)
class AdapterContents:
    dialect: str  # "peft", "kohya" or "diffusers"
    factors: tuple[Factors, ...]
    replacements: tuple[Replacement, ...] = ()
    token_rows: tuple[TokenRows, ...] = ()
    differences: tuple[Difference, ...] = ()
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)  # a single file's, by key


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """A LoRA adapter that has been read and checked. Get one from `open_adapter`."""

    _name: str  # the source, fit for a message
    _contents: AdapterContents
    _metadata: dict[str, str] = field(default_factory=dict)
    _stamp: object = None  # equal for as long as its local files are unchanged
    _bytes: int = 0  # of its tensors, as stored

    @property
    def targets(self) -> list[str]:
        """The modules that it changes, sorted, as the adapter names them."""
        held = self._contents
        changes = held.factors + held.replacements + held.token_rows + held.differences
        return sorted({change.module for change in changes})

    @property
    def metadata(self) -> dict[str, str]:
        """The weights file's own string metadata."""
        return dict(self._metadata)

    @property
    def _title(self) -> str:
        """Its ModelSpec title, or else the name of its file or folder."""
        if title := self._metadata.get("modelspec.title"):
            return title
        folder, name = os.path.split(self._name.rstrip("/"))
        stem = os.path.splitext(name)[0]
        if stem in ("adapter_model", "adapter_config"):
            return os.path.basename(folder) or stem
        return name.removesuffix(".safetensors")

    @property
    def _order(self) -> tuple[int, str]:
        """Its place in a mix. It follows the values, so no spelling of a mix changes the bits."""
        digest = 0
        for factors in self._contents.factors:
            for tensor in (factors.down, factors.up):
                digest = zlib.crc32(tensor.numpy().ravel()[:_SAMPLED].tobytes(), digest)
        return digest, self._name

    def __repr__(self) -> str:
        return f"<Adapter {self._name!r}: {len(self.targets):,} modules>"


def bytes_of(adapter: Adapter) -> int:
    return adapter._bytes
