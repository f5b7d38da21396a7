"""Run by test_compile.py: builds real cubins through the launchers, with no GPU."""

import re
import subprocess
import tempfile

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from weight_loader.encoding import E2M1, E4M3, TARGETS, Element, Encoding
from weight_loader.kernels import (
    cast,
    dequantize,
    fuse,
    quantize,
    triton_cast,
    triton_dequantize,
    triton_fuse,
    triton_quantize,
)
from weight_loader.plan.reads import SEGMENT


class Compiler:
    """Stands in for a kernel: it specialises the arguments as a launch would, and compiles."""

    def __init__(self, kernel, capability):
        self.kernel, self.target, self.built = kernel, GPUTarget("cuda", capability, 32), {}
        self.backend = make_backend(self.target)
        self.bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **keywords):
        bound, specialised, options = self.bind(*arguments, **keywords)
        if (key := str(specialised)) not in self.built:
            options, *source = self.kernel._pack_args(
                self.backend, keywords, bound, specialised, options
            )
            self.built[key] = triton.compile(
                ASTSource(self.kernel, *source), self.target, vars(options)
            )
        self.ptx, self.cubin = (self.built[key].asm[form] for form in ("ptx", "cubin"))

    def spilled_bytes(self):
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.check_output(command, text=True)
        return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def has_16_byte(operation, ptx):
    return re.search(rf"\b{operation}\.global\S*\.(v4\.[bu]32|v2\.[bu]64)\b", ptx)


def launch_cast(source_type, target_type, size, skew=0):
    segments = np.zeros(1, SEGMENT)
    segments["source_type"], segments["target_type"] = source_type, target_type
    table, launches = cast.make_tables(segments, *np.array([[skew], [size], [0]]))[0]
    cast.launch(torch.from_numpy(table), launches, torch.zeros(1, dtype=torch.int32))


def launch_fuse(first, count, *form, strength=1.0):
    words, flags = torch.zeros(9, dtype=torch.int64), torch.zeros(9, dtype=torch.int32)
    fuse.launch(words[first % 2 :], [fuse.TileRange(first, count, *form)], strength, flags)


def launch_dequantize(element, word, axis=1, order=(), **more):
    encoding = Encoding("", element, (1, 32), axis, order, zero=8 * (element.kind == "unsigned"))
    stored = {"codes": torch.zeros(64, 64, dtype=word), "scales": torch.ones(64, 2), **more}
    values = torch.empty(64, 64, dtype=torch.bfloat16)
    dequantize.launch(dequantize.Tile(encoding, (64, 64), stored), values)


kernels = triton_cast.cast_kernel, triton_fuse.fuse_kernel
kernels += triton_dequantize.dequantize_kernel, triton_quantize.quantize_kernel
for capability in (80, 90):
    caster = triton_cast.cast_kernel = Compiler(kernels[0], capability)
    for pair in [(0, 0), (1, 3), (2, 4), (3, 1), (4, 2), (4, 3)]:  # each type, in and out
        launch_cast(*pair, 1 << 20)
        assert has_16_byte("ld", caster.ptx) and has_16_byte("st", caster.ptx), pair
        assert not re.search(r"ld\.global\.[bu](8|16)\b", caster.ptx), pair
    for pair in [(0, 0), (2, 3)]:
        launch_cast(*pair, 1 << 20, skew=1)
        assert not has_16_byte("ld", caster.ptx), pair
    forms = len(caster.built)
    for size in (32, 4096, 3 << 30):
        launch_cast(4, 3, size)
    assert len(caster.built) == forms, "a new size recompiled the cast"

    fuser = triton_fuse.fuse_kernel = Compiler(kernels[1], capability)
    for first, count, strength in [(32, 1, 1.0), (1, 5, 0.5), (7001, 1 << 20, -3)]:
        launch_fuse(first, count, 4, 4, 4, True, False, False, False, strength=strength)
    assert len(fuser.built) == 1, "a new table or strength recompiled the fusion"
    # Factors in bf16, f16 and f32, the last with DoRA's scale and then in a mix.
    for factors, scaled, mixed in [(4, 0, 0), (3, 0, 0), (2, 1, 0), (2, 0, 1)]:
        launch_fuse(32, 1, 4, 4, factors, True, scaled, False, mixed)
        assert has_16_byte("ld", fuser.ptx) and has_16_byte("st", fuser.ptx)
        assert re.search(r"mma\S*\.f32\.b?f16\.b?f16", fuser.ptx), "no tensor cores"
        assert "cp.async" in fuser.ptx, "the loop is not pipelined"
        assert "tf32" not in fuser.ptx and fuser.spilled_bytes() == 0, (factors, scaled, mixed)
    launch_fuse(32, 1, 2, 3, 4, False, False, True, False)

    decoder = triton_dequantize.dequantize_kernel = Compiler(kernels[2], capability)
    launch_dequantize(E4M3, torch.uint8)
    launch_dequantize(E2M1, torch.uint8, order=(1, 0))
    groups = torch.zeros(1, 64, dtype=torch.int32)
    launch_dequantize(
        Element("unsigned", 4), torch.int32, 0, (0, 4, 1, 5, 2, 6, 3, 7), groups=groups
    )
    assert "e4m3x2" not in decoder.ptx and "fma." not in decoder.ptx
    coder = triton_quantize.quantize_kernel = Compiler(kernels[3], capability)
    for encoding in TARGETS.values():
        values, codes = (
            torch.ones(256, 256, dtype=torch.bfloat16),
            torch.empty(1, dtype=torch.uint8),
        )
        tile = dequantize.Tile(encoding, (256, 256), {})
        quantize.launch(values, tile, codes, torch.empty(2, 2), torch.bfloat16, 1.0)
        assert "div.rn.f32" in coder.ptx and "e4m3x2" not in coder.ptx
    print("compiled for", capability)
