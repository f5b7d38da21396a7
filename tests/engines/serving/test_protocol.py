from contextlib import contextmanager, nullcontext

import pytest

import weight_loader as wl
from weight_loader.engines.serving import protocol


def run(steps, **second_rank):
    """A swap on two ranks. The second answers the named steps as given."""

    def call(step, *_):
        steps.append(step)
        return [{"result": (0, 0)}, second_rank.get(step, {"result": (0, 0)})]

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
        ({"stage": {"result": (1, 0)}}, wl.AdapterError, "stage settle"),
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


def update(steps, answers):
    """`answers` has the second rank's next answers to each step; later ones are a success."""

    def call(step, *_):
        steps.append(step := step.removeprefix("update."))
        return [DONE, answers[step].pop(0) if answers.get(step) else DONE]

    protocol.update(call, nullcontext, protocol.NewCheckpoint("new", "new"))


DONE, BUSY = {"result": (0, 0)}, {"result": None}


@pytest.mark.parametrize(
    ("answers", "kind", "expected"),
    [
        ({"poll": [BUSY, BUSY]}, None, "poll poll commit"),
        ({"poll": [BUSY, FAILURE]}, wl.DeviceError, "poll"),
        ({"begin": [FAILURE]}, wl.DeviceError, ""),
        ({"poll": [{"result": (1, 0)}]}, wl.CheckpointError, ""),
        ({"commit": [FAILURE]}, wl.DeviceError, "commit revert"),
        ({"commit": [FAILURE], "revert": [FAILURE]}, None, "commit revert commit"),
        ({"commit": [FAILURE] * 2, "revert": [FAILURE]}, protocol.Diverged, "commit revert commit"),
        ({"settle": [FAILURE]}, None, "commit"),
    ],
)
def test_an_update_ends_with_every_rank_on_one_side(answers, kind, expected):
    with pytest.raises(kind) if kind else nullcontext():
        update(steps := [], answers)
    assert steps == ["begin", "poll", *expected.split(), "settle"]
