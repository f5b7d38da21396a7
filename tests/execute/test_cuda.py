"""The CUDA path: what holds on any GPU, and what only the double's counters and settings show."""

import gc
import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.support import (
    ON_DOUBLE,
    assert_same,
    layers,
    misalign,
    open_resources,
    randn,
    run_python,
    write_file,
)
from weight_loader import kernels
from weight_loader.devices import gpus, nvml
from weight_loader.execute import Executor, pump, reader
from weight_loader.execute.exchange import _Exchange
from weight_loader.execute.pump import Pump
from weight_loader.plan.moves import make_move
from weight_loader.plan.options import parse_options

pytestmark = pytest.mark.cuda
needs_double = pytest.mark.skipif(not ON_DOUBLE, reason="needs the double of the CUDA runtime")

MIB = 1 << 20
GPU = torch.device("cuda:0")
TENSORS = {f"t{n}": randn(size, seed=n) for n, size in enumerate([150_001, 7, 70_000, 300] * 3)}
SMALL_RING = {"staging_bytes": MIB}  # so that every slot is used many times


@pytest.fixture
def checkpoint(tmp_path):
    with wl.open(misalign(write_file(tmp_path / "m.safetensors", TENSORS))) as opened:
        yield opened


@pytest.fixture
def counters():
    import cuda_double

    torch.zeros(1, device=GPU).cpu()
    gc.collect()
    torch.cuda.empty_cache()
    cuda_double.reset_counters()
    return cuda_double.counters


def pinned_bytes():
    """None on a real GPU, which keeps no such count."""
    if not ON_DOUBLE:
        return None
    import cuda_double

    return cuda_double.counters()["pinned_bytes"]


def halves():
    return {name: tensor.half() for name, tensor in TENSORS.items()}


def slots_are_reused(checkpoint):
    assert_same(checkpoint.load(device=GPU, **SMALL_RING), TENSORS)


def the_caller_is_still_reading_the_old_weights(checkpoint):
    model = {name: torch.ones(tensor.shape, device=GPU) for name, tensor in TENSORS.items()}
    old = [tensor.clone() for tensor in model.values()]
    checkpoint.load_into(model)
    assert all(tensor.cpu().eq(1).all() for tensor in old)
    assert_same(model, TENSORS)


def the_consumer_turns_to_another_stream(checkpoint):
    streams = [torch.cuda.Stream(GPU), torch.cuda.Stream(GPU)]
    # Large ones, which need no kernel: reading a kernel's overflow flags would wait too.
    loading = checkpoint.stream(device=GPU, names=["t0", "t2", "t4", "t6"])
    try:
        for number in range(4):
            with torch.cuda.stream(streams[number % 2]):
                name, tensor = next(loading)
                assert_same(tensor.clone(), TENSORS[name])
    finally:
        loading.close()


def the_destination_is_strided(checkpoint):
    name = "t0"
    model = {name: torch.ones(2 * len(TENSORS[name]), device=GPU)[::2]}
    checkpoint.load_into(model, names=name, **SMALL_RING)
    assert_same(model[name], TENSORS[name])


def a_read_fails_while_copies_are_queued(checkpoint):
    real, ended = reader.Batch.wait, []

    def third_fails(batch, seconds):
        if len(ended) == 2:
            raise wl.CheckpointError("The disk has gone.")
        if is_over := real(batch, seconds):
            ended.append(batch)
        return is_over

    model = {name: torch.ones(tensor.shape, device=GPU) for name, tensor in TENSORS.items()}
    with mock.patch.object(reader.Batch, "wait", third_fails), pytest.raises(wl.CheckpointError):
        checkpoint.load_into(model, **SMALL_RING)
    for tensor in model.values():
        tensor.zero_()
    torch.cuda.synchronize()
    assert not any(tensor.cpu().any() for tensor in model.values())


def exchanged(checkpoint, model=None):
    """Through the exchange between ranks, on the GPU as under NCCL, in a group of one."""
    ranks = mock.Mock(rank=0, size=1, aim_at=lambda wanted: wanted, all_gather=torch.Tensor.copy_)
    ranks.roll_call = lambda *numbers: [numbers]
    options = replace(parse_options(None, SMALL_RING), group=ranks)
    moves = [make_move(n, i, device=GPU, into=model and model[n]) for n, i in checkpoint.items()]
    return Executor().load(moves, options)


def ranks_exchange(checkpoint):
    assert_same(exchanged(checkpoint), TENSORS)


def ranks_exchange_while_the_caller_reads_the_old_weights(checkpoint):
    model = {name: torch.ones(tensor.shape, device=GPU) for name, tensor in TENSORS.items()}
    with mock.patch.object(Pump, "_wait_for_caller", lambda *_: None):  # it would stand in
        old = [tensor.clone() for tensor in model.values()]
        exchanged(checkpoint, model)
    assert all(tensor.cpu().eq(1).all() for tensor in old)
    assert_same(model, TENSORS)


RACES = [
    ("Pump._wait_for_transfer", slots_are_reused),
    ("Pump._wait_for_transfer", the_consumer_turns_to_another_stream),
    ("Pump._wait_for_caller", the_caller_is_still_reading_the_old_weights),
    ("Pump._wait_for_other_streams", the_destination_is_strided),
    ("Pump._wait_before_closing", a_read_fails_while_copies_are_queued),
    ("_Exchange._wait_for_writes", ranks_exchange),
    ("_Exchange._wait_for_caller", ranks_exchange_while_the_caller_reads_the_old_weights),
]


@pytest.mark.parametrize("race", [race for _, race in RACES])
def test_the_result_is_right_when(checkpoint, race):
    race(checkpoint)


@needs_double
@pytest.mark.parametrize(("wait", "race"), RACES)
def test_taking_out_any_one_wait_is_caught(checkpoint, wait, race):
    methods = {f"{kind.__name__}.{name}" for kind in (Pump, _Exchange) for name in vars(kind)}
    assert {method for method in methods if "._wait" in method} == set(dict(RACES))
    mutant = """
        import os, sys, torch, weight_loader as wl
        from tests.execute import test_cuda
        kind, name = sys.argv[1].split(".")
        setattr(getattr(test_cuda, kind), name, lambda *_: None)
        torch.cuda.Event.query = lambda _: False  # or polling would stand in for it
        test_cuda.pump._POLLS = 0
        getattr(test_cuda, sys.argv[2])(checkpoint := wl.open(sys.argv[3]))
        os._exit(0)
    """
    with pytest.raises(AssertionError, match=f"in {race.__name__}"):
        run_python(mutant, wait, race.__name__, checkpoint["t0"].file)  # a race can crash it


@pytest.mark.parametrize("polls", [True, False])
@pytest.mark.parametrize("triton", [True, False])
def test_casts_through_a_small_ring(checkpoint, monkeypatch, triton, polls):
    assert not kernels._triton_failed
    monkeypatch.setattr(kernels, "_triton_failed", not triton)
    if not polls:  # as on a GPU that is slower than the disk
        monkeypatch.setattr(torch.cuda.Event, "query", lambda _: False)
        monkeypatch.setattr(pump, "_POLLS", 1)
    assert_same(
        checkpoint.load(device=GPU, dtype=torch.float16, io="direct", **SMALL_RING), halves()
    )
    assert kernels._triton_failed != triton


def test_torch_takes_over_when_triton_cannot_build(checkpoint, monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels, "_triton_failed", False)
    monkeypatch.setattr("weight_loader.kernels.cast.launch", fail)
    with pytest.warns(RuntimeWarning, match="C compiler"):
        assert_same(checkpoint.load(device=GPU, dtype=torch.float16), halves())


def test_one_call_fills_a_model_spread_over_every_device(tmp_path):
    places = ["cpu", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    model = nn.ModuleDict(
        {
            "layers": nn.ModuleList(
                nn.Linear(32, 32, device=places[n % len(places)]) for n in range(6)
            )
        }
    )
    wl.open(write_file(tmp_path / "m.safetensors", layers(6))).load_into(model, "layers")
    assert_same(model.state_dict(), {n: t.float() for n, t in layers(6).items() if "layers" in n})
    assert {str(parameter.device) for parameter in model.parameters()} == set(places)
    assert torch.cuda.current_device() == 0


@needs_double
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_bytes_cross_once_from_pinned_memory_within_the_budgets(
    tmp_path, counters, dtype, monkeypatch
):
    monkeypatch.setattr("weight_loader.kernels.cast.BLOCK", 1 << 17)
    tensors = {f"t{n}": randn(5 * MIB, seed=n) for n in range(5)}
    pinned = counters()["pinned_bytes"]  # torch keeps what earlier tests had it pin
    loaded = wl.load(
        write_file(tmp_path / "m.safetensors", tensors),
        device=GPU,
        dtype=dtype,
        staging_bytes=32 * MIB,
    )
    seen = counters()
    assert 100 * MIB <= seen["h2d_pinned_bytes"] <= 101 * MIB and seen["h2d_pageable_bytes"] == 0
    assert 0 < seen["peak_pinned_bytes"] - pinned <= 32 * MIB and seen["pinned_bytes"] == pinned
    assert seen["peak_device_bytes"] <= sum(t.nbytes for t in loaded.values()) + 32 * MIB
    assert seen["device_syncs"] == seen["pending_operations"] == 0
    assert_same(loaded, {name: tensor.to(dtype) for name, tensor in tensors.items()})


@needs_double
def test_30000_small_tensors_travel_together(tmp_path, counters):
    values = randn(30_000, 64)
    path = write_file(
        tmp_path / "m.safetensors", {f"t{n:05}": row.clone() for n, row in enumerate(values)}
    )
    loaded = wl.load(path, device=GPU)
    seen = counters()
    assert seen["copies"] < 100 and seen["h2d_pageable_bytes"] == 0
    assert seen["stream_syncs"] + seen["event_syncs"] + seen["device_syncs"] < 20
    assert_same(torch.stack([tensor.cpu() for tensor in loaded.values()]), values)


@pytest.mark.parametrize("failure", ["memory", "read", "interrupt", "abandon"])
def test_a_failure_in_mid_load_frees_everything(checkpoint, tmp_path, monkeypatch, failure):
    options = {"device": GPU, "dtype": torch.float16, **SMALL_RING}
    for limit in ("_FIRST_BYTES", "_LARGEST_BYTES"):  # so that progress is reported in mid-load
        monkeypatch.setattr(f"weight_loader.plan.load_plan.{limit}", 100_000)
    gc.collect()
    pinned = pinned_bytes()  # torch keeps what earlier tests had it pin
    assert_same(wl.load(checkpoint["t0"].file, **options), halves())
    doomed = wl.open(write_file(tmp_path / "doomed.safetensors", TENSORS))
    before = torch.cuda.memory_allocated(GPU), open_resources()

    def fail(done, total):
        if done > total // 3 and failure == "memory":
            torch.empty(1 << 42, device=GPU)
        if done > total // 3 and failure == "interrupt":
            raise KeyboardInterrupt
        if done and failure == "read":
            os.truncate(doomed["t0"].file, 0)

    errors = {"memory": wl.DeviceError, "read": wl.CheckpointError, "interrupt": KeyboardInterrupt}
    if failure == "abandon":
        next(doomed.stream(**options))
    else:
        with pytest.raises(errors[failure]) as kept:  # a traceback that is kept must hold nothing
            doomed.load(progress=fail, **options)
        assert kept.traceback
    assert (torch.cuda.memory_allocated(GPU), open_resources()) == before
    doomed.close()
    assert pinned_bytes() == pinned
    assert_same(checkpoint.load(**options), halves())


def test_too_little_memory_is_refused_first_and_the_holders_are_named(checkpoint, monkeypatch):
    monkeypatch.setattr(gpus, "free_memory", lambda place: 1_000_000)
    monkeypatch.setattr(nvml, "holders", lambda uuid: [nvml.Holder(4242, "trainer", 3 * 10**9)])
    with pytest.raises(
        wl.DeviceError,
        match=r"needs 2\.6 MB on cuda:0.*1\.0 MB.*trainer \(pid 4242\) holds 3\.0 GB",
    ):
        checkpoint.load(device=GPU)


@needs_double
def test_nvml_is_matched_by_uuid():
    for index in range(2):  # the double's NVML lists them the other way round
        uuid = gpus.uuid_of(torch.device("cuda", index))
        assert nvml.memory(uuid)[1] == torch.cuda.get_device_properties(index).total_memory
        assert nvml.link(uuid).gigabytes_per_second > 0 and nvml.nearby_cpus(uuid)
        assert nvml.holders(uuid) is not None


def test_readers_run_on_the_gpus_own_cpus(checkpoint, monkeypatch):
    usable = os.sched_getaffinity(0)
    if len(usable) < 2:
        pytest.skip("needs two CPUs")
    monkeypatch.setattr(gpus, "_node_cpus", lambda uuid: frozenset({max(usable), 10_000}))
    assert_same(checkpoint.load(device=GPU), TENSORS)  # so that CUDA and torch start their threads
    before = set(os.listdir("/proc/self/task"))
    loading = checkpoint.stream(device=GPU, threads=1, **SMALL_RING)
    next(loading)
    open_resources()
    new = set(os.listdir("/proc/self/task")) - before
    assert {frozenset(os.sched_getaffinity(int(thread))) for thread in new} == {
        frozenset({max(usable)})
    }
    assert os.sched_getaffinity(0) == usable
    loading.close()


@needs_double
def test_a_machine_that_refuses_pinning_and_nvml_still_loads(checkpoint):
    printed = run_python(
        """
        import json, sys, warnings, torch, weight_loader as wl
        from tests.execute.test_cuda import SMALL_RING, assert_same, halves
        from weight_loader.cli import main
        assert not torch.cuda.is_initialized()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loaded = wl.load(sys.argv[1], device="cuda:1", dtype="f16", **SMALL_RING)
        assert_same(loaded, halves())
        assert sum("refused to pin" in str(warning.message) for warning in caught) == 1
        try:
            wl.load(sys.argv[1], device="cuda:0")
        except wl.DeviceError as error:
            assert "needs 2.6 MB" in str(error), error
            main(["doctor", "--json"])
        """,
        checkpoint["t0"].file,
        CUDA_DOUBLE_PINNED_MB="0",
        CUDA_DOUBLE_MEMORY_MB="2,256",
        CUDA_DOUBLE_NVML_UNSUPPORTED="MemoryInfo,Pcie,Processes,Affinity",
    )
    found = [(gpu["total_memory"], gpu["pcie"]) for gpu in json.loads(printed)["gpus"]]
    assert found == [(2 * MIB, None), (256 * MIB, None)]
