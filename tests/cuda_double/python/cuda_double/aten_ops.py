"""Replaces ATen's CUDA kernels with its CPU kernels, queued on the current stream.

This happens in the dispatcher, so it holds in every thread. Allocation, views, record_stream
and plain copies stay PyTorch's own code. An op with no CPU kernel is left alone, and fails.
"""

import functools
import warnings

import torch

from .launch import host_alias, launch

aten = torch.ops.aten
NO_KERNEL = {
    "empty",
    "empty_strided",
    "_efficientzerotensor",
    "is_set_to",
    "_local_scalar_dense",
    "_fused_sdp_choice",
}
TAKE_CPU_INDICES = {"index", "_index_put_impl_"}
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")


def _map(function, value):
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value):
    found = []
    _map(found.append, value)
    return found


def _device_of(name, args):
    """The one CUDA device of the operands. Mixing devices is an error, as on a GPU."""
    devices = {
        t.device for t in _tensors(args) if t.is_cuda or (t.dim() and name not in TAKE_CPU_INDICES)
    }
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
    return devices.pop() if devices else args["device"]


def _adapt(op, name, device, args):
    """Reword arguments that the CUDA kernel takes but the CPU kernel does not."""
    for formal in op._schema.arguments:
        value = args.get(formal.name)
        if formal.name == "generator":  # repeatable under manual_seed, but not a GPU's numbers
            source = value or torch.cuda.default_generators[device.index]
            source.set_offset(source.get_offset() + 4)
            seed = hash((source.initial_seed(), source.get_offset()))
            args["generator"] = torch.Generator("cpu").manual_seed(seed)
        elif (
            isinstance(formal.type, torch.TensorType)
            and isinstance(value, (int, float, complex))
            and not torch._C._should_allow_numbers_as_tensors(name)
        ):
            dtype = torch.result_type(_tensors(args)[0], value)
            args[formal.name] = torch.tensor(value, dtype=dtype, device="cpu")
    if args.get("half_to_float"):
        args.update(self=args["self"].float(), half_to_float=False)


def _moved(args, convert, device):
    return _map(convert, args) | ({"device": torch.device(device)} if "device" in args else {})


def _meta(tensor):
    if tensor.is_cpu and not tensor.dim():
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _host(tensor):  # CPU operands are read at launch, device operands when the kernel runs
    return host_alias(tensor) if tensor.is_cuda else tensor.clone()


def _call(op, args):
    formals = op._schema.arguments
    positional = [args[f.name] for f in formals if not f.kwarg_only and f.name in args]
    return op(
        *positional, **{f.name: args[f.name] for f in formals if f.kwarg_only and f.name in args}
    )


def _store(targets, results):
    for target, result in zip(targets, _tensors(results), strict=True):
        if target is not result and target.numel() and result.numel():
            target.copy_(result.reshape(target.shape))


def _emulate(op, name, *positional, **keywords):
    formals = op._schema.arguments
    args = dict(zip((f.name for f in formals), positional, strict=False)) | keywords
    for formal in formals:
        if formal.name not in args and not formal.kwarg_only:
            args[formal.name] = formal.default_value
    device = _device_of(name, args)
    _adapt(op, name, device, args)

    try:  # learn the outputs' shapes without looking at any data
        trial = _moved(args, _meta, "meta")
        results, computed = _call(op, trial), False
    except Exception:  # shapes depend on data (nonzero, equal...): a GPU would wait here too
        torch.cuda.current_stream(device).synchronize()
        trial = _moved(args, _host, "cpu")
        trial |= {f.name: _map(torch.clone, trial[f.name]) for f in formals if f.is_out}
        results, computed = _call(op, trial), True

    given = {
        id(t): real
        for t, real in zip(_tensors(trial), _tensors(args), strict=False)
        if real.is_cuda
    }

    def output(result):
        if (real := given.get(id(result))) is None:
            return torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=device
            )
        return real if real.shape == result.shape else real.resize_(result.shape)

    outputs = _map(output, results)
    targets = [host_alias(t) for t in _tensors(outputs)]
    if computed:
        _store(targets, results)
    else:
        operands = _moved(args, _host, "cpu")
        changed = [operands[f.name] for f in formals if f.alias_info and f.alias_info.is_write]
        launch(
            device,
            lambda: _store(targets, _call(op, operands)),
            _tensors(operands),
            targets + _tensors(changed),
        )
    return outputs


def _copy(target, source, non_blocking=False):
    """Only a cast or strided copy within one device is a kernel; PyTorch does the rest itself."""
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    layouts = {(t.dtype, t.shape, t.is_conj(), t.is_neg()) for t in (target, source)}
    is_memcpy = len(layouts) == 1 and target.is_contiguous() and source.is_contiguous()
    if target.device != source.device or is_memcpy:
        return aten.copy_.default.redispatch(CPU_KEYS, target, source, non_blocking)
    written, read = host_alias(target), host_alias(source).expand(target.shape)
    launch(target.device, lambda: written.copy_(read), [read], [written])
    return target


def install(_module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "overriding a previously registered kernel"
        for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, rest = full_name.partition("::")
            name, _, overload = rest.partition(".")
            if namespace != "aten" or name in NO_KERNEL:
                continue
            op = getattr(getattr(aten, name), overload or "default")
            on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(full_name, "CPU")
            if on_cpu and not op.is_view and torch.Tag.inplace_view not in op.tags:
                _library.impl(op, functools.partial(_emulate, op, name), "CUDA")
        _library.impl("copy_", _copy, "CUDA")
    # Steer attention and convolution away from kernels that exist only for GPUs.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False
