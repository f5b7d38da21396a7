"""Prometheus metrics, in the registry that the engine's own /metrics shows."""

from prometheus_client import Counter, Gauge, Summary

from .protocol import State

KINDS = ("swap", "update")
OUTCOMES = ("succeeded", "refused", "timed_out", "failed", "diverged")

CHANGES = Counter("weight_loader_changes", "Swaps and updates, by outcome.", ["kind", "outcome"])
STAGED = Summary("weight_loader_staged_seconds", "Reading and checking, while serving.", ["kind"])
PAUSED = Summary("weight_loader_paused_seconds", "How long requests were held.", ["kind"])
READ = Counter("weight_loader_read_bytes", "Read by all ranks, to be staged.", ["kind"])
_CHECKPOINT = Gauge(
    "weight_loader_active_checkpoint",
    "1 for the checkpoint in use. The one that the server started with has an empty name.",
    ["name"],
    multiprocess_mode="livemax",
)
_ADAPTER = Gauge(
    "weight_loader_active_adapter",
    "The strength of each active adapter.",
    ["name"],
    multiprocess_mode="livemax",
)


def start() -> None:
    """A counter that first appears at 1 shows no increase."""
    for kind in KINDS:
        for outcome in OUTCOMES:
            CHANGES.labels(kind, outcome)


def show(old: State, new: State) -> None:
    for gauge, before, now in (
        (_CHECKPOINT, [old.checkpoint or ""], {new.checkpoint or "": 1.0}),
        (_ADAPTER, list(old.adapters), new.adapters),
    ):
        for name in before:
            gauge.labels(name).set(0)  # with several processes, a removed one keeps its value
            gauge.remove(name)
        for name, value in now.items():
            gauge.labels(name).set(value)
