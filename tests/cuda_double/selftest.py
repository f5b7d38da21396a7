"""Shows that the double passes correct pipelines and catches broken ones: run PYTHON selftest.py"""

import ctypes
import importlib.util
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import cuda_double
import pynvml
import torch
import triton
import triton.language as tl

N, CHUNKS = 1024, 6
DATA = torch.randn(CHUNKS, N, generator=torch.Generator().manual_seed(0))
CHECKS = []


def check(title):
    return lambda function: CHECKS.append((title, function))


def raises(text, function):
    try:
        function()
    except Exception as error:
        return text in str(error)
    return False


def child(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
    )


@triton.jit
def cast_kernel(source, target, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, mask=i < n).to(target.dtype.element_ty), mask=i < n)


def triton_cast(target, source):
    n = source.numel()
    cast_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](
        source, target, n, BLOCK=256, num_warps=4
    )


def pipeline(cast, bug=None, poll=False):
    """Pinned ring -> copy stream -> cast stream -> caller's stream. True if the data is right."""
    caller, copier, caster = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    ring = torch.empty(2, N, pin_memory=True)
    scratch = torch.empty(2, N, device="cuda")
    weights = torch.ones(CHUNKS, N, dtype=torch.bfloat16, device="cuda")
    old_sum = weights.float().sum()  # the caller is still using the old weights
    copied, consumed = ([torch.cuda.Event() for _ in range(2)] for _ in range(2))
    if bug != "caller":
        copier.wait_stream(caller)
    for i in range(CHUNKS):
        slot = i % 2
        while poll and not copied[slot].query():
            pass
        if bug != "ring" and not poll:
            copied[slot].synchronize()
        ring[slot] = DATA[i]
        with torch.cuda.stream(copier):
            if bug != "scratch":
                copier.wait_event(consumed[slot])
            scratch[slot].copy_(ring[slot], non_blocking=True)
            copied[slot].record()
        with torch.cuda.stream(caster):
            if bug != "copy":
                caster.wait_event(copied[slot])
            cast(weights[i], scratch[slot])
            consumed[slot].record()
    if bug != "consumer":
        caller.wait_stream(caster)
    result = weights.clone()
    caster.synchronize()  # these two come too late to help, and must not hide the bugs
    torch.cuda.synchronize()
    return torch.equal(result.cpu(), DATA.bfloat16()) and old_sum.item() == CHUNKS * N


CASTS = (triton_cast, torch.Tensor.copy_)
check("correct ring gives right data (Triton and ATen casts)")(lambda: all(map(pipeline, CASTS)))
check("correct ring that polls its events")(
    lambda: all(pipeline(cast, poll=True) for cast in CASTS)
)
for name, mistake in {
    "ring": "pinned slot reused before its copy's event",
    "copy": "kernel does not wait for the copy",
    "scratch": "device scratch overwritten before the kernel read it",
    "consumer": "caller's stream does not wait for the loader",
    "caller": "loader does not wait for the caller's earlier work",
}.items():
    check(f"caught: {mistake}")(lambda bug=name: not any(pipeline(cast, bug) for cast in CASTS))


@check("caught: kernel does not wait for the copy, though the host later does")
def _():
    def attempt(cast, wait):
        host, copier = DATA[0].pin_memory(), torch.cuda.Stream()
        scratch, result = torch.zeros(2, N, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(copier):
            scratch.copy_(host, non_blocking=True)
        if wait:
            torch.cuda.current_stream().wait_stream(copier)
        cast(result, scratch)
        copier.synchronize()
        return torch.equal(result.cpu(), DATA[0])

    return all(attempt(cast, True) and not attempt(cast, False) for cast in CASTS)


@check("long queues on two streams run faster than they were issued")
def _():
    host, copier = torch.randn(10_000, 4).pin_memory(), torch.cuda.Stream()
    scratch, result = torch.empty(2, *host.shape, device="cuda")
    start = time.process_time()
    for i in range(len(host)):
        with torch.cuda.stream(copier):
            scratch[i].copy_(host[i], non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        result[i].copy_(scratch[i])
    issued = time.process_time()
    torch.cuda.synchronize()
    return time.process_time() - issued < issued - start and torch.equal(result.cpu(), host)


@check("correct rings in four threads at once")
def _():
    with ThreadPoolExecutor(4) as pool:
        return all(pool.map(lambda i: pipeline(CASTS[i % 2], poll=i % 4 < 2), range(16)))


@check("caught: missing record_stream (right with it)")
def _():
    def attempt(record):
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            loaded = DATA.cuda()
        doubled = loaded * 2
        if record:
            loaded.record_stream(torch.cuda.current_stream())
        del loaded
        with torch.cuda.stream(side):
            torch.zeros_like(DATA).cuda()  # takes the freed block, if it may
        return torch.equal(doubled.cpu(), DATA * 2)

    return attempt(True) and not attempt(False)


@check("caught: device-to-host result read before a synchronise")
def _():
    host = torch.zeros_like(DATA).pin_memory().copy_(DATA.cuda(), non_blocking=True)
    early = host.clone()
    torch.cuda.current_stream().synchronize()
    return not early.any() and torch.equal(host, DATA)


@check("caught: host dereferences a device pointer (SIGSEGV)")
def _():
    code = "import ctypes, resource, torch; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    code += "t = torch.empty(4, device='cuda'); print('alive', flush=True); "
    code += "ctypes.string_at(t.data_ptr(), 4)"
    result = child(code)
    return result.stdout == "alive\n" and result.returncode == -signal.SIGSEGV


@check("caught: memory unregistered under a queued copy (right after a wait)")
def _():
    host, cudart = torch.frombuffer(mmap.mmap(-1, 4 * N), dtype=torch.float32), torch.cuda.cudart()
    host.copy_(DATA[0])
    assert (
        not host.is_pinned()
        and not int(cudart.cudaHostRegister(host.data_ptr(), 4 * N, 0))
        and host.is_pinned()
    )
    device = host.cuda(non_blocking=True)
    refused = int(cudart.cudaHostUnregister(host.data_ptr()))
    cuda_double.library.cudaGetLastError()
    return (
        refused
        and torch.equal(device.cpu(), DATA[0])
        and not int(cudart.cudaHostUnregister(host.data_ptr()))
    )


@check("caught: operands on the wrong device (ATen and Triton)")
def _():
    far = DATA.to("cuda:1")
    return (
        raises("same device", lambda: far + DATA.cuda())
        and raises("same device", lambda: far + DATA)
        and raises("cannot access", lambda: triton_cast(far, far))
        and raises("cannot access", lambda: triton_cast(DATA.cuda(), DATA))
    )


check("fresh device memory is poisoned")(lambda: torch.empty(N, device="cuda").cpu().isnan().all())


@check("pageable async copy reads its source at once, yet arrives late")
def _():
    host, side = DATA.clone(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        device = host.cuda(non_blocking=True)
    host.zero_()
    early = device.cpu()
    side.synchronize()
    return early.isnan().all() and torch.equal(device.cpu(), DATA)


@check("cudaMemcpy2DAsync and cudaMemsetAsync through ctypes")
def _():
    cudart, p, n = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p, ctypes.c_size_t
    host, device = DATA.pin_memory(), torch.empty(CHUNKS, 16, device="cuda")
    assert not cudart.cudaMemsetAsync(p(device.data_ptr()), 0, n(device.nbytes), None)
    assert not cudart.cudaMemcpy2DAsync(
        p(device.data_ptr()), n(64), p(host.data_ptr()), n(4 * N), n(32), n(CHUNKS), 1, None
    )
    return torch.equal(device.cpu(), torch.cat([DATA[:, :8], torch.zeros(CHUNKS, 8)], 1))


@check("Triton: views of one storage, pointer tables, and no waiting")
def _():
    @triton.jit
    def gather(table, target, N: tl.constexpr):
        source = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(target + tl.arange(0, N), tl.load(source + tl.arange(0, N)))

    both = DATA.cuda()
    table = torch.tensor([both[2].data_ptr()], device="cuda")
    cuda_double.reset_counters()
    triton_cast(both[1].view(torch.float16)[:N], both[0])
    gather[(1,)](table, both[3], N)
    seen, want = cuda_double.counters(), DATA.clone()
    want[1].view(torch.float16)[:N], want[3] = DATA[0], DATA[2]
    same = torch.equal(both.cpu().view(torch.int32), want.view(torch.int32))
    return same and (seen["pending_operations"], seen["copies"]) == (2, 0)


@check("Triton: casts among float32, float16, bfloat16 and float8 match the CPU")
def _():
    def matches(source, dtype):
        target = torch.empty(source.shape, dtype=dtype, device="cuda")
        triton_cast(target, source.cuda())
        return torch.allclose(
            target.cpu().float(), source.to(dtype).float(), rtol=0, atol=0, equal_nan=True
        )

    wide, narrow = (
        (torch.float32, torch.float16, torch.bfloat16),
        (torch.float8_e4m3fn, torch.float8_e5m2),
    )
    every_byte, values = torch.arange(256).to(torch.uint8), DATA[0] * torch.logspace(-8, 1, N)
    return all(matches(every_byte.view(a), b) for a in narrow for b in wide) and all(
        matches(values.to(a), b) for a in wide for b in wide + narrow
    )


@check("ATen: fill_, casts, strided copy_, addmm_, masks")
def _():
    def work(x):
        y = torch.empty(N, CHUNKS, device=x.device).fill_(2)
        y[::2].copy_(x.t()[::2].half())
        return y.addmm_(x.t(), x @ x.t(), alpha=0.5)[y > 0]

    return torch.allclose(work(DATA.cuda()).cpu(), work(DATA), atol=1e-2)


@check("ATen: a small transformers forward matches the CPU")
def _():
    if importlib.util.find_spec("transformers") is None:
        return None
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, tokens = LlamaForCausalLM(config).eval(), torch.arange(12).view(2, 6)
    with torch.no_grad():
        return torch.allclose(
            model(tokens).logits, model.cuda()(tokens.cuda()).logits.cpu(), atol=1e-5
        )


@check("a failing queued kernel raises at the next wait")
def _():
    DATA.cuda()[torch.tensor([CHUNKS], device="cuda")]
    return raises("queued kernel failed", torch.cuda.synchronize)


@check("a real kernel launch fails loudly")
def _():
    result = child("import torch; torch.zeros(4, device='cuda') + 1", CUDA_DOUBLE_HOOKS="")
    return (
        result.returncode == 1
        and "CUDA error: cuda-double: cannot execute real GPU kernels" in result.stderr
    )


@check("NVML: order differs from CUDA's; UUID lookup, memory, PCIe, affinity")
def _():
    pynvml.nvmlInit()
    held, cuda = DATA.cuda(), torch.cuda.get_device_properties(0)
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{cuda.uuid}")
    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    assert pynvml.nvmlDeviceGetCount() == torch.cuda.device_count() == 2
    assert (
        pynvml.nvmlDeviceGetName(card) == cuda.name
        and pynvml.nvmlDeviceGetPciInfo(card).bus == cuda.pci_bus_id
    )
    assert (memory.free, memory.total) == torch.cuda.mem_get_info(0) and memory.used >= held.nbytes
    assert (
        pynvml.nvmlDeviceGetMaxPcieLinkGeneration(card),
        pynvml.nvmlDeviceGetCurrPcieLinkWidth(card),
    ) == (5, 16)
    assert any(pynvml.nvmlDeviceGetCpuAffinity(card, 16)) and any(
        pynvml.nvmlDeviceGetMemoryAffinity(card, 1, 0)
    )
    return pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0)) != f"GPU-{cuda.uuid}"


@check("out of memory, fork after CUDA init, and counters at exit")
def _():
    code = """if 1:
        import os, torch, cuda_double
        assert not cuda_double.counters()["initialised"]
        torch.cuda.is_available()
        if not os.fork():
            try: torch.empty(1, device="cuda")
            except RuntimeError: print("fork", flush=True)
            os._exit(0)
        os.wait()
        try: torch.empty(9 << 20, device="cuda")
        except torch.OutOfMemoryError: print("oom")
        torch.empty(1000).pin_memory().cuda(), torch.empty(10).cuda(), torch.cuda.synchronize()"""
    with tempfile.NamedTemporaryFile("r") as file:
        result = child(code, CUDA_DOUBLE_MEMORY_MB="32", CUDA_DOUBLE_COUNTERS=file.name)
        assert result.stdout.split() == ["fork", "oom"], result.stderr
        want = {
            "h2d_pinned_bytes": 4000,
            "h2d_pageable_bytes": 40,
            "copies": 2,
            "device_syncs": 1,
            "peak_pinned_bytes": 4096,
            "peak_device_bytes": 2 << 20,
        }
        return want.items() <= json.load(file).items()


def main():
    failures = 0
    for title, function in CHECKS:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # so that each check starts on poison, not on an earlier result
        try:
            outcome = function()
        except Exception:
            traceback.print_exc()
            outcome = False
        print("skip" if outcome is None else "pass" if outcome else "FAIL", title, flush=True)
        failures += outcome is not None and not outcome
    print(f"{failures} of {len(CHECKS)} checks failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
