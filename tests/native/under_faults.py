"""Run by test_faults.py, in a process that has faults.cpp preloaded."""

import ctypes
import errno
import os
import signal
import threading
import time

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, misalign, open_resources, randn, write_file

NONE, SHORT, INTERRUPT, FAIL, FAIL_DIRECT, REFUSE_OPEN, SLOW = range(7)
TENSORS = {f"t{i:02}": randn(size, seed=i) for i, size in enumerate([3, 700_001, 50, 9000] * 3)}


def inject(kind, code=0, offset=0):
    return ctypes.CDLL(None).inject(kind, code, ctypes.c_long(offset))


@pytest.fixture
def checkpoint(tmp_path):
    opened = wl.open(misalign(write_file(tmp_path / "m.safetensors", TENSORS)))
    assert_same(opened.load(), TENSORS)  # torch starts its own threads here
    before = open_resources()
    yield opened
    inject(NONE)
    assert open_resources() == before
    assert_same(opened.load(), TENSORS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("io", "kind", "code"),
    [
        *[(io, SHORT, size) for io in ("buffered", "direct") for size in (1001, 8192, 70_001)],
        *[(io, INTERRUPT, 0) for io in ("buffered", "direct")],
        *[("direct", FAIL_DIRECT, code) for code in (errno.EINVAL, errno.EFAULT, errno.ENOMEM)],
        ("direct", REFUSE_OPEN, 0),
    ],
)
def test_recoverable_faults_give_the_right_tensors(checkpoint, io, kind, code, dtype):
    inject(kind, code)
    loaded = checkpoint.load(io=io, dtype=dtype)
    assert inject(NONE) > 0
    assert_same(loaded, {name: tensor.to(dtype) for name, tensor in TENSORS.items()})


@pytest.mark.parametrize("io", ["buffered", "direct"])
@pytest.mark.parametrize("code", [errno.EIO, errno.ENOMEM])
def test_a_failed_read_names_the_file_and_the_cause(checkpoint, io, code):
    inject(FAIL, code, 4_000_000)
    with pytest.raises(wl.CheckpointError, match=rf"m\.safetensors.*{os.strerror(code)}"):
        checkpoint.load(io=io)


def test_load_into_says_which_tensors_a_failed_read_left_unloaded(checkpoint):
    model = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    inject(FAIL, errno.EIO, 4_000_000)
    with pytest.raises(wl.CheckpointError, match="not loaded") as caught:
        checkpoint.load_into(model)
    wrong = [name for name in model if not torch.equal(model[name], TENSORS[name])]
    assert wrong and all(name in str(caught.value) for name in wrong)


def test_ctrl_c_stops_a_slow_load(checkpoint):
    inject(SLOW)  # some 500 reads of 0.1 s each, on one thread
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        checkpoint.load(threads=1, staging_bytes=1 << 18)
    assert time.monotonic() - started < 1.3
    timer.join()
