"""Run by test_compile.py: builds real cubins through the launchers, with no GPU."""

import re

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from weight_loader.delta import Delta
from weight_loader.kernels import cast, fuse, triton_cast, triton_fuse
from weight_loader.plan import SEGMENT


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
        assert self.built[key].asm["cubin"]
        self.ptx = self.built[key].asm["ptx"]


def has_16_byte(operation, ptx):
    return re.search(rf"\b{operation}\.global\S*\.(v4\.[bu]32|v2\.[bu]64)\b", ptx)


def launch_cast(source_type, target_type, size, skew=0):
    segments = np.zeros(1, SEGMENT)
    segments["source_type"], segments["target_type"] = source_type, target_type
    table, launches = cast.make_table(segments, np.array([skew]), np.array([size]))
    cast.launch(torch.from_numpy(table), launches, torch.zeros(1, dtype=torch.int32))


def launch_fuse(rows, columns, rank, source=torch.bfloat16, target=torch.bfloat16, **scales):
    delta = Delta(torch.ones(rows, rank), torch.ones(rank, columns), **scales)
    tensors = (torch.empty(rows * columns, dtype=dtype) for dtype in (source, target))
    for piece in fuse.pieces(*tensors, 0, delta):
        fuse.launch(piece, torch.zeros(rows + 1, dtype=torch.int32)[rows])


kernels = triton_cast.cast_kernel, triton_fuse.fuse_kernel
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
    for shape in [(64, 128, 16), (1, 16, 1), (577, 4096, 200)]:
        launch_fuse(*shape)
    assert len(fuser.built) == 1, "a new shape recompiled the fusion"
    assert has_16_byte("ld", fuser.ptx) and has_16_byte("st", fuser.ptx)
    assert "tf32" not in fuser.ptx
    launch_fuse(
        5, 7, 3, torch.float32, torch.float16, row_scale=torch.ones(5), column_scale=torch.ones(7)
    )
    print("compiled for", capability)
