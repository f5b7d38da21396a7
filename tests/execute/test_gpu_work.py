"""How much work a GPU is given, by the double's counters."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, state, write_peft
from tests.support import ON_DOUBLE, assert_same, randn, run_python, write_file

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not ON_DOUBLE, reason="needs the double of the CUDA runtime"),
]

MIB = 1 << 20
TENSORS = {f"t{n}": randn(size, seed=n) for n, size in enumerate([3 * MIB, 64, MIB + 4] * 3)}
RING = {"device": "cuda:0", "staging_bytes": 16 * MIB}  # 4 slots of 4 MiB, for 48 MiB


@pytest.fixture
def checkpoint(tmp_path):
    with wl.open(write_file(tmp_path / "m.safetensors", TENSORS)) as opened:
        yield opened


def counted(work):
    import cuda_double

    cuda_double.reset_counters()
    result = work()
    seen = cuda_double.counters()
    seen["waits"] = seen["stream_syncs"] + seen["event_syncs"] + seen["device_syncs"]
    return result, seen


@pytest.mark.parametrize("threads", [2, 64])
@pytest.mark.parametrize("io", ["buffered", "direct"])
def test_copies_do_not_shrink_with_the_reads(checkpoint, threads, io):
    loaded, seen = counted(lambda: checkpoint.load(threads=threads, io=io, **RING))
    assert seen["copies"] <= 18 + len(TENSORS) and seen["waits"] == seen["kernels"] == 0
    assert_same(loaded, TENSORS)


def test_the_ring_is_pinned_once_and_kept_until_the_checkpoint_closes(checkpoint):
    before = counted(lambda: None)[1]["pinned_bytes"]
    checkpoint.load(**RING)
    model, seen = counted(lambda: checkpoint.load(**RING))
    assert seen["pinnings"] == 0 and seen["pinned_bytes"] == before + 16 * MIB
    assert counted(lambda: checkpoint.load_into(model, staging_bytes=16 * MIB))[1]["pinnings"] == 0
    assert counted(checkpoint.close)[1]["pinned_bytes"] == before


def test_loads_at_once_each_have_a_ring_and_one_is_kept(checkpoint):
    before = counted(lambda: None)[1]["pinned_bytes"]
    with ThreadPoolExecutor(3) as pool:
        for loaded in pool.map(lambda _: checkpoint.load(**RING), range(3)):
            assert_same(loaded, TENSORS)
    assert counted(lambda: None)[1]["pinned_bytes"] == before + 16 * MIB


def test_copies_go_on_while_a_streams_consumer_is_busy(checkpoint):
    import cuda_double

    cuda_double.reset_counters()
    loading = checkpoint.stream(**RING)
    first = next(loading)[1]
    deadline = time.monotonic() + 60
    while cuda_double.counters()["h2d_pinned_bytes"] < first.nbytes + TENSORS["t2"].nbytes:
        assert time.monotonic() < deadline, "nothing was copied ahead"
        time.sleep(0.01)
    loading.close()


def test_a_load_with_no_cast_never_starts_triton_and_a_child_leaves_the_ring_alone(tmp_path):
    small = {f"t{n}": randn(5, seed=n).to([torch.half, torch.int8][n % 2]) for n in range(100)}
    run_python(
        """
        import os, sys, cuda_double, weight_loader as wl
        from safetensors.torch import load_file
        from tests.support import assert_same
        checkpoint = wl.open(sys.argv[1])
        assert_same(checkpoint.load(device="cuda"), load_file(sys.argv[1]))
        assert "triton" not in sys.modules
        if not (child := os.fork()):
            assert_same(checkpoint.load(), load_file(sys.argv[1]))
            checkpoint.close()
            os._exit(0 if cuda_double.counters()["pinned_bytes"] else 1)
        assert os.waitpid(child, 0)[1] == 0
        """,
        write_file(tmp_path / "m.safetensors", small),
    )


@pytest.mark.parametrize("dora", [False, True])
def test_a_swap_is_one_fusion_with_no_upload(tmp_path, dora):
    model = Net().to("cuda", torch.bfloat16)
    swapper = wl.LoraSwapper(model, keep="device")
    for seed, name in enumerate("ab"):
        tensors = factors(("up", "down", "square"), seed=seed, dora=dora)
        swapper.add(name, write_peft(tmp_path / name, tensors, use_dora=dora))
    for choice in ["a", "b", *[{"a": 0.5}] * (not dora)]:
        seen = counted(lambda c=choice: swapper.activate(c))[1]
        assert seen["kernels"] <= 3 and seen["waits"] <= 2
        assert seen["h2d_pinned_bytes"] == seen["h2d_pageable_bytes"] == 0


@pytest.mark.parametrize("strength", [1.0, -0.3])
def test_a_rehearsed_swap_makes_no_plan_and_follows_the_base(tmp_path, monkeypatch, strength):
    adapter, results = write_peft(tmp_path, factors()), {}
    new = {name: tensor * 2 for name, tensor in state(Net().bfloat16()).items()}
    for keep in ("host", "device"):
        model = Net().to("cuda", torch.bfloat16)
        swapper = wl.LoraSwapper(model, keep=keep)
        swapper.add("a", adapter)
        with monkeypatch.context() as patch:
            if keep == "device":
                patch.setattr("weight_loader.execute.executor.plan_load", None)
            swapper.activate({"a": strength})
        results[keep] = [state(model)]
        swapper.update(new)
        swapper.activate(None)
        with swapper.updating(), torch.no_grad():
            model.up.weight.data = model.up.weight + 1  # at another address
        swapper.activate({"a": strength})
        results[keep].append(state(model))
    for ours, planned in zip(results["device"], results["host"], strict=True):
        assert_same(ours, planned)


def test_a_base_on_the_host_is_pinned_and_gives_the_same_bits(tmp_path):
    results, adapter = {}, write_peft(tmp_path, factors(), lora_alpha=3.3)
    before = counted(lambda: None)[1]["pinned_bytes"]
    for keep in ("device", "host"):
        model = Net().to("cuda", torch.bfloat16)
        swapper = wl.LoraSwapper(model, keep=keep)
        swapper.add("a", adapter)
        seen = counted(lambda s=swapper: s.activate({"a": 0.7}))[1]
        results[keep] = state(model)
    assert seen["h2d_pinned_bytes"] == model.up.weight.nbytes + model.down.weight.nbytes
    assert seen["pinnings"] == 0
    assert_same(results["host"], results["device"])
    del swapper
    assert counted(lambda: None)[1]["pinned_bytes"] == before


@pytest.mark.parametrize("keep", ["auto", "host"])
def test_an_update_crosses_the_bus_once_and_pins_only_what_the_host_stages(checkpoint, keep):
    model = {name: torch.zeros_like(tensor, device="cuda") for name, tensor in TENSORS.items()}
    swapper = wl.LoraSwapper(model, keep=keep, staging_bytes=16 * MIB)
    before, size = counted(torch.cuda.synchronize)[1], sum(t.nbytes for t in TENSORS.values())
    allocated = torch.cuda.memory_allocated()
    seen = counted(lambda: swapper.update(checkpoint))[1]
    assert size <= seen["h2d_pinned_bytes"] < size + 4096 and not seen["h2d_pageable_bytes"]
    assert seen["waits"] <= 2 and seen["pinned_bytes"] == before["pinned_bytes"]
    pinned = seen["peak_pinned_bytes"] - before["pinned_bytes"]
    assert pinned <= 16 * MIB if keep == "auto" else pinned >= size
    assert torch.cuda.memory_allocated() == allocated
    assert_same(model, TENSORS)


def test_the_gpu_check_runs_to_its_report(tmp_path):
    one = "tests/execute/test_gpu_work.py::test_copies_go_on_while_a_streams_consumer_is_busy"
    arguments = ["--tiny", "--out", tmp_path, "--data", tmp_path, "--tests", one]
    run_python(
        "import runpy; runpy.run_module('benchmarks.gpu_check', run_name='__main__')", *arguments
    )
    report = (tmp_path / "report.md").read_text()
    assert report.count(": passed, ") == 6 and "Its speeds mean nothing" in report
    assert "| weight_loader |" in report and "| rank 16, bfloat16, keep=device |" in report
