"""These also run under ThreadSanitizer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, layers, open_resources, write_shards

TENSORS = layers(12, 200)
SMALL_READS = {"threads": 8, "staging_bytes": 1 << 20}


@pytest.fixture
def checkpoint(tmp_path):
    return wl.open(write_shards(tmp_path, TENSORS, 3))


@pytest.mark.parametrize("io", ["auto", "direct", "buffered", "mmap"])
def test_one_checkpoint_serves_many_threads(checkpoint, io):
    def work(number):
        dtype = [torch.bfloat16, torch.float32][number % 2]
        read = checkpoint.stream if number % 3 else checkpoint.load
        loaded = dict(read(io=io, dtype=dtype, **SMALL_READS))
        assert_same(loaded, {name: tensor.to(dtype) for name, tensor in TENSORS.items()})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_tensors_can_be_dropped_on_other_threads_while_their_neighbours_load(checkpoint):
    with ThreadPoolExecutor(3) as pool:
        for _ in range(5):
            stream = checkpoint.stream(**SMALL_READS)
            checks = [pool.submit(assert_same, tensor, TENSORS[name]) for name, tensor in stream]
            assert len([check.result() for check in checks]) == len(TENSORS)


def test_a_stream_can_be_closed_with_reads_in_flight(checkpoint):
    checkpoint.load()
    before = open_resources()
    for taken in range(12):
        stream = checkpoint.stream(io="direct", **SMALL_READS)
        for _ in range(taken):
            next(stream)
        stream.close()
    assert open_resources() == before


def test_a_failed_read_stops_the_other_threads(checkpoint, tmp_path):
    stream = checkpoint.stream(io="direct", **SMALL_READS)
    next(stream)
    (tmp_path / "model-00003-of-00003.safetensors").write_bytes(b"")
    with pytest.raises(wl.CheckpointError, match=r"model-00003.*changed"):
        list(stream)
