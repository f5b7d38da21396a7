"""Makes Triton's interpreter behave like a launch: queued, in place, and without waiting.

Left alone, it copies each argument's whole storage to the host and back with blocking copies.
That drains the current stream at every launch, which hides ordering bugs.
"""

import dataclasses
import functools
import inspect
import threading
import types

import numpy as np

_one_at_a_time = threading.RLock()  # the interpreter patches triton.language while it runs


def _queue_launches(interpreter):
    run_now = interpreter.GridExecutor.__call__

    def run(executor, args):
        with _one_at_a_time:
            run_now(executor, **args)

    def to_host(value, tensors):
        from .launch import host_alias

        if isinstance(value, tuple):
            return interpreter._tuple_create(value, [to_host(item, tensors) for item in value])
        if isinstance(value, interpreter.TensorDescriptor):
            return dataclasses.replace(value, base=to_host(value.base, tensors))
        if not hasattr(value, "data_ptr"):
            return value
        tensors.append(interpreter._unwrap_tensor(value))
        return interpreter._rewrap_tensor(host_alias(tensors[-1]), value)

    def call(executor, /, *positional, **keywords):
        import torch

        from .launch import host_alias, launch

        keywords = {k: v for k, v in keywords.items() if k in executor.arg_names}  # no num_warps
        args = inspect.getcallargs(executor.fn, *positional, **keywords)
        tensors = []
        aliases = {name: to_host(value, tensors) for name, value in args.items()}
        if not any(t.is_cuda for t in tensors):
            return run(executor, args)
        device = torch.cuda.current_device()  # Triton launches here, wherever the tensors are
        for t in tensors:
            if t.numel() and not (t.device.index == device if t.is_cuda else t.is_pinned()):
                raise ValueError(
                    f"a Triton kernel on cuda:{device} cannot access a {t.device} tensor"
                )
        if callable(executor.grid):
            executor.grid = executor.grid(args)
        launch(device, functools.partial(run, executor, aliases), [], map(host_alias, tensors))
        return None

    interpreter.GridExecutor.__call__ = call


def _follow_device_pointers(interpreter):
    """Lets a kernel use addresses that it loads from a table of data_ptr() values."""
    real = interpreter._interpreter

    def translating(function, position):
        def call(*args):
            from .launch import ARENA, ARENA_SIZE

            p = args[position]
            p = np.where((p >= ARENA) & (p < ARENA + ARENA_SIZE), p + np.uint64(ARENA_SIZE), p)
            return function(*args[:position], p, *args[position + 1 :])

        return call

    pointer_position = {"load": 0, "store": 0, "atomic_cas": 0, "atomic_rmw": 1}
    wrapped = {name: translating(getattr(real, name), at) for name, at in pointer_position.items()}
    interpreter._interpreter = types.SimpleNamespace(**(vars(real) | wrapped))


def _round_like_a_gpu(interpreter):
    """The interpreter truncates float32 to bfloat16; Triton's default is nearest-even.

    It also misrounds to float8, and loses NaN, infinity and some subnormals coming from it.
    """
    tl, convert = interpreter.tl, interpreter._convert_float
    names = {
        "fp8e4nv": "float8_e4m3fn",
        "fp8e5": "float8_e5m2",
        "fp16": "float16",
        "bf16": "bfloat16",
        "fp32": "float32",
    }

    def through_torch(data, source, target):
        import torch

        source_type, target_type = (getattr(torch, names[t.name]) for t in (source, target))
        values = torch.from_numpy(data.flatten().view(np.uint8)).view(source_type).float()
        if target.is_fp8():  # Triton compiles this cast to cvt.rn.satfinite
            values = values.clamp(torch.finfo(target_type).min, torch.finfo(target_type).max)
        bits = values.to(target_type).view(torch.uint8).numpy()
        return bits.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)

    def convert_float(data, source, target, rounding):
        nearest = rounding != interpreter._ir.ROUNDING_MODE.RTZ
        if (
            (source.is_fp8() or target.is_fp8())
            and nearest
            and {source.name, target.name} <= names.keys()
        ):
            return through_torch(data, source, target)
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.view(np.uint16).astype(np.uint32) << 16
        if (source, target) == (tl.float32, tl.bfloat16) and nearest:
            bits = data.view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return np.where(np.isnan(data), 0x7FFF, rounded).astype(np.uint16)
        return convert(data, source, target, rounding)

    interpreter._convert_float = convert_float


def install(interpreter):
    _queue_launches(interpreter)
    _follow_device_pointers(interpreter)
    _round_like_a_gpu(interpreter)
