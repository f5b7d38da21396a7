"""The figures that we are held to."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.trials import Comparison

# Our speed over the fastest peer's in the same run, and over the bare hardware's, by case.
_Bounds = tuple[dict[str, float], dict[str, float]]
_CPU_GOALS: _Bounds = (
    {"cached": 1, "cached-cast": 4, "small": 6, "cold": 1, "mapped": 1, "mapped-cold": 1},
    {"cold": 0.9},
)
_GPU_GOALS: _Bounds = (
    {"cached": 1, "cached-cast": 1, "cold": 1, "cold-cast": 1, "small": 1},
    {"cold": 0.9, "cold-cast": 0.9},
)

GPU_OVER_PEERS, GPU_OF_HARDWARE = 1.0, 0.9
GPU_SWAP_COPIES = 2.0  # a swap at rank 16, over one copy of its weights on the device
# For Llama-3-8B's shapes.
GPU_LOAD_COUNTS = {"copies": 1100, "host waits": 4}
GPU_SWAP_COUNTS = {"launches": 16, "host waits": 2, "bytes uploaded": 0}

CAST_SHARE = 0.9
OPEN_SPEEDUP = 1.0
LINEAR_GROWTH = 1.5  # time per item at a larger count over that at a smaller; linear gives 1
LOAD_OVERHEAD_MIB = 256
LAYER_READ_EXCESS_PERCENT = 5
PYTORCH_SPEEDUP = 2.0
DCP_SPEEDUP = 2.0
LAYERED_COST = 1.3  # over one whole load
SWAP_SPEEDUP, LORA_LOAD_SPEEDUP = 20, 3  # times PEFT's speed
SWAP_COPIES = 2.0  # a swap, over one copy of its weights
VLLM_SPEEDUPS = {"cold": 1.5, "cached": 3.0, "mixture": 1.0}  # over the faster of vLLM's loaders
VLLM_OVER_COPYING = 1.3  # over commit 673d766, which read each tensor for vLLM to copy
VLLM_SHARE_OF_BASE = 0.95
RECODE_SPEEDUP = 10.0  # to decode block FP8 or to quantise to it, over torch
FUSED_KL_OVER_UNFUSED, FUSED_KL = 1.5, 0.01  # either will do
FP8_KL = 0.1
SGLANG_SPEEDUPS = {"cold": 1.0, "cached": 2.0}  # over SGLang's default loader
REMOTE_SPEEDUP = 4.0
REMOTE_LEVEL = 1.0
UPDATE_GAP_SHARE = 0.5  # the longest gap between tokens, over that of vLLM's reload_weights
UPDATE_COPIES = 1.5  # an update's pause outside an engine, over one copy of the weights
SWAP_PAUSE_SHARE = 0.5  # in vLLM, over that of the first release
REMAP_SECONDS = 10.0  # for a million features


@dataclass(frozen=True)
class Target:
    what: str
    measured: float | None
    bound: float
    unit: str = "x"
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        met = self.measured <= self.bound if self.at_most else self.measured >= self.bound
        return "met" if met else "missed"


def for_loading(comparisons: Sequence[Comparison], device: str) -> list[Target]:
    over_peer, over_limit = _CPU_GOALS if device == "cpu" else _GPU_GOALS
    hardware = "the bare disk" if device == "cpu" else "the slower of disk and pinned copy"
    found = [
        Target(f"{c.case}, against {rival}", measured, bounds[c.case])
        for c in comparisons
        for rival, measured, bounds in (
            ("the fastest peer", c.against_peer, over_peer),
            (hardware, c.against_limit, over_limit),
        )
        if c.case in bounds
    ]
    ours = {c.case: result.seconds for c in comparisons for result in c.finished("ours")}
    if ours.keys() >= {"cached", "cached-cast"}:
        share = ours["cached"] / ours["cached-cast"]
        found.append(Target("cached-cast, against our own rate with no cast", share, CAST_SHARE))
    return found
