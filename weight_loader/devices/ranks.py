"""The ranks of a torch.distributed group, as they agree that all is well and exchange bytes.

Every exchange is preceded by a roll call. A rank that fails answers the next roll call with its
error instead, so every rank raises and none is left waiting in a collective.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from .. import errors
from . import HOST

_MESSAGE_BYTES = 2048


class Ranks:
    def __init__(self, group: object) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed process group that this rank belongs to, not "
                f"{type(group).__name__}"
            )
        self._group = group
        self.rank, self.size = group.rank(), group.size()
        # `get_backend` says "undefined" after a plain init_process_group().
        pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
        backends = {device: backend for device, _, backend in pairs}
        self._has_gpus = backends.get("cuda") == "nccl"
        self._has_host = "cpu" in backends or not self._has_gpus
        self._wanted = HOST
        self.awaited = True  # whether the others will hold another roll call

    def aim_at(self, wanted: torch.device) -> torch.device:
        """Where bytes that are bound for `wanted` are exchanged. Roll calls use that GPU too."""
        self._wanted = wanted
        return wanted if self._has_gpus and wanted.type == "cuda" else self._for_roll_call()

    def _for_roll_call(self) -> torch.device:
        if self._has_host:
            return HOST
        is_gpu = self._wanted.type == "cuda"
        return self._wanted if is_gpu else torch.device("cuda", torch.cuda.current_device())

    def all_gather(self, everyone: torch.Tensor, own: torch.Tensor) -> None:
        # torch 2.13 renamed it, and warns of the old name.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        with self._connected():
            gather(everyone, own, group=self._group)

    def all_to_all(
        self, incoming: torch.Tensor, outgoing: torch.Tensor, received: list[int], sent: list[int]
    ) -> None:
        with self._connected():
            dist.all_to_all_single(incoming, outgoing, received, sent, group=self._group)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's, after a roll call."""
        sizes = [size for size, _ in self.roll_call(len(data))]
        own = torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8)
        own = own.to(self._for_roll_call())
        self.all_gather(everyone := own.new_empty(self.size * len(own)), own)
        rows = everyone.cpu().view(self.size, -1).numpy()
        return [row[:size].tobytes() for row, size in zip(rows, sizes, strict=True)]

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.awaited = False
            raise errors.CheckpointError(
                f"Rank {self.rank} lost the other ranks in mid-load: {error}"
            ) from error

    def roll_call(self, first: int = 0, second: int = 0) -> list[list[int]]:
        """Gives every rank's two numbers, or raises the error of a rank that failed."""
        answers = self._gather([0, first, second], torch.int64)
        if any(failed for failed, _, _ in answers):
            self.awaited = False
            raise _first_error(self._gather_messages(""))
        return [numbers for _, *numbers in answers]

    def report(self, error: BaseException) -> None:
        if not self.awaited or sys.is_finalizing() or not dist.is_initialized():
            return
        self.awaited = False
        cause = "its stream was closed early" if isinstance(error, GeneratorExit) else error
        with suppress(Exception):  # the error that is being reported matters more
            self._gather([1, 0, 0], torch.int64)
            self._gather_messages(f"{type(error).__name__}: {cause}")

    def _gather(self, values: list[int], dtype: torch.dtype) -> list[list[int]]:
        own = torch.tensor(values, dtype=dtype, device=self._for_roll_call())
        everyone = own.new_empty(self.size * len(values))
        self.all_gather(everyone, own)
        return everyone.view(self.size, -1).tolist()

    def _gather_messages(self, message: str) -> list[str]:
        padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        messages = self._gather(list(padded), torch.uint8)
        return [bytes(text).rstrip(b"\0").decode(errors="replace") for text in messages]


def _first_error(messages: list[str]) -> errors.WeightLoaderError:
    rank, message = next((rank, text) for rank, text in enumerate(messages) if text)
    kind = errors.error_class(message.partition(":")[0])
    return kind(f"The load failed on rank {rank} of the group, with {message}")
