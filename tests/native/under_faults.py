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
from tests.support import (
    assert_same,
    can_be_cold,
    make_cold,
    misalign,
    open_resources,
    randn,
    write_file,
    write_shards,
)
from weight_loader.execute import Executor
from weight_loader.plan.options import parse_options
from weight_loader.sources import LocalFile

NONE, SHORT, INTERRUPT, FAIL, FAIL_DIRECT, REFUSE_OPEN, SLOW, BLIND, NARROW = range(9)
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


@pytest.mark.parametrize(
    "fault",
    [(NONE,), (BLIND,), (BLIND, errno.ENOSYS), (BLIND, errno.ENOSYS, 1)],
    ids=["cachestat", "mincore", "one page", "one page that arrives at once"],
)
def test_cached_shards_are_told_from_cold_ones_by_every_means(tmp_path, fault):
    tensors = {f"t{i}": randn(1 << 22, seed=i) for i in range(4)}
    write_shards(tmp_path, tensors, 4)
    shards, options = sorted(tmp_path.glob("*.safetensors")), parse_options()
    opened = wl.open(tmp_path)
    if not can_be_cold(shards[0]):
        pytest.skip("this file system has no direct I/O")
    make_cold(shards[1])
    inject(*fault)
    try:
        cached = [LocalFile.at(str(shard)).is_cached() for shard in shards]
        make_cold(shards[1])
        assert_same(Executor().load(opened._moves(options), options), tensors)
    finally:
        assert (inject(NONE) > 0) == (fault[0] == BLIND)
    assert cached == [True, False, True, True]
    assert options.tally.paths() == {"direct": 1 << 24, "buffered": 3 << 24}


def test_ctrl_c_stops_a_slow_load(checkpoint):
    inject(SLOW)  # some 500 reads of 0.1 s each, on one thread
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        checkpoint.load(threads=1, staging_bytes=1 << 18)
    assert time.monotonic() - started < 1.3
    timer.join()


@pytest.mark.parametrize("io", ["direct", "buffered"])
def test_ctrl_c_does_not_wait_for_whole_reads_from_a_narrow_mount(tmp_path, io):
    opened = wl.open(path := write_file(tmp_path / "m.safetensors", {"w": torch.ones(1 << 24)}))
    if not can_be_cold(path):
        pytest.skip("this file system has no direct I/O")
    make_cold(path)
    inject(NARROW)
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    options = parse_options(None, {"io": io})
    with pytest.raises(KeyboardInterrupt):
        Executor().load(opened._moves(options), options)
    inject(NONE)
    timer.join()
    # Each of 16 threads has started a read of 4 MiB, which would take 16 s in all.
    assert not options.tally.paths()
