"""Builds the extension. Everything else is in pyproject.toml."""

import os
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

# No -march: SIMD is chosen at run time. No contraction: a fused multiply-add appears only where
# the kernels ask for one, so every compiler gives the same bits.
flags = ["-O3", "-Wall", "-Wextra", "-Wno-psabi", "-ffp-contract=off", "-pthread"]
link_flags = ["-pthread"]
if sanitizers := os.environ.get("WEIGHT_LOADER_SANITIZE"):
    flags += ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    link_flags += [f"-fsanitize={sanitizers}"]

with ParallelCompile():
    setup(
        ext_modules=[
            Pybind11Extension(
                "weight_loader._core",
                sorted(glob("csrc/*.cpp")),
                depends=sorted(glob("csrc/*.h")),
                cxx_std=17,
                extra_compile_args=flags,
                extra_link_args=link_flags,
            )
        ]
    )
