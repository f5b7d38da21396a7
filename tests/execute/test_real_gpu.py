"""What the double of CUDA cannot show."""

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, factors, write_peft
from tests.support import (
    ON_DOUBLE,
    assert_same,
    can_be_cold,
    layers,
    randn,
    run_python,
    write_file,
)
from weight_loader.checkpoint import stream_with
from weight_loader.plan.options import parse_options

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(ON_DOUBLE, reason="needs a real GPU")]


def test_a_captured_graph_follows_a_swap(tmp_path):
    model = Net().to("cuda", torch.float32)
    swapper, inputs = wl.LoraSwapper(model), randn(4, model.up.in_features).cuda()
    swapper.add("a", write_peft(tmp_path, factors()))
    base = model.up(inputs).detach()
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = model.up(inputs)
    for choice in ("a", None):
        swapper.activate(choice)
        graph.replay()
        assert torch.equal(outputs, model.up(inputs))
        assert torch.allclose(outputs, base) == (choice is None)


def test_tensors_come_from_the_callers_memory_pool(tmp_path):
    path, pool = write_file(tmp_path / "m.safetensors", layers()), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        loaded = wl.load(path, device="cuda", dtype=torch.float16)
    segments = [range(s["address"], s["address"] + s["total_size"]) for s in pool.snapshot()]
    assert all(any(t.data_ptr() in segment for segment in segments) for t in loaded.values())
    assert_same(loaded, {name: tensor.half() for name, tensor in layers().items()})


def test_direct_reads_land_in_slots_that_are_pinned_already(tmp_path):
    tensors = {"w": randn(1 << 24)}
    path = write_file(tmp_path / "m.safetensors", tensors)
    if not can_be_cold(path):
        pytest.skip("this file system has no direct I/O")
    checkpoint = wl.open(path)
    for _ in range(2):
        options = parse_options(None, {"device": "cuda", "io": "direct"})
        assert_same(dict(stream_with(checkpoint, options)), tensors)
        assert options.tally.paths() == {"direct": tensors["w"].nbytes}


def test_ranks_exchange_over_nccl_after_a_plain_init_process_group(tmp_path):
    """On each GPU, with no `set_device`. With one GPU, the group has one rank."""
    script = tmp_path / "rank.py"
    script.write_text(
        """
import sys, torch, torch.distributed as dist, weight_loader as wl
from dataclasses import replace
from tests.support import assert_same, layers
from weight_loader.devices.ranks import Ranks
from weight_loader.execute import Executor
from weight_loader.plan.options import parse_options

def main(rank, size, folder):
    dist.init_process_group(init_method=f"file://{folder}/store", rank=rank, world_size=size)
    options = parse_options(None, {"device": rank, "staging_bytes": 1 << 20})
    options = replace(options, group=Ranks(dist.group.WORLD))
    moves = wl.open(f"{folder}/m.safetensors")._moves(options)
    assert_same(Executor().load(moves, options), layers(8, 256))
    others = [n for n in range(size) if n != rank]
    assert not any(torch.cuda.memory_reserved(n) for n in others)
    dist.destroy_process_group()

if __name__ == "__main__":
    size = min(4, torch.cuda.device_count())
    torch.multiprocessing.spawn(main, (size, sys.argv[1]), size)
"""
    )
    write_file(tmp_path / "m.safetensors", layers(8, 256))
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    run_python(code, script, tmp_path, NCCL_SOCKET_IFNAME="lo", timeout=100)
