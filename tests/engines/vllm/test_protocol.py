from contextlib import contextmanager

import pytest

import weight_loader as wl
from weight_loader.engines.vllm import protocol


def run(steps, **second_rank):
    """A swap on two ranks. The second answers the named steps as given."""

    def call(step, *_):
        steps.append(step)
        return [{"result": 0}, second_rank.get(step, {"result": 0})]

    @contextmanager
    def paused():
        steps.append("pause")
        yield

    protocol.swap(call, paused, [])


FAILURE = {"error": "DeviceError", "message": "no room"}


@pytest.mark.parametrize(
    ("second_rank", "kind", "expected"),
    [
        ({"stage": FAILURE}, wl.DeviceError, "stage settle"),
        ({"stage": {"result": 1}}, wl.AdapterError, "stage settle"),
        ({"commit": FAILURE}, wl.DeviceError, "stage pause commit revert settle"),
        (
            {"commit": FAILURE, "revert": FAILURE},
            protocol.Diverged,
            "stage pause commit revert settle",
        ),
    ],
)
def test_one_ranks_failure_stops_or_reverts_them_all(second_rank, kind, expected):
    with pytest.raises(kind):
        run(steps := [], **second_rank)
    assert steps == expected.split()
