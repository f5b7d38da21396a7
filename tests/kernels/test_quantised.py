"""The Triton kernels in the interpreter, on every layout's own tiles."""

import pytest
import torch

import weight_loader as wl
from tests.quantised.makers import make
from tests.quantised.test_quantize import awkward
from tests.support import assert_same
from weight_loader.encoding import TARGETS
from weight_loader.execute import tiles
from weight_loader.kernels import dequantize, quantize

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="loads run them on the GPU")


@pytest.mark.parametrize("kind", ["FP8", "W8A8", "W4A16_ASYM", "NVFP4A16", "gpt-oss", "nf4 nested"])
def test_the_decoding_kernel_gives_the_librarys_bits(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(dequantize, "TILE_ROWS", 128)
    monkeypatch.setattr(tiles, "dequantize", lambda *given: dequantize.launch(*given) or False)
    made = make(kind)
    assert_same(wl.load(made.write(tmp_path), dequantize=True)[made.name], made.decoded)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("run", [quantize.launch, quantize.reference])
def test_the_quantising_kernel_and_its_reference_give_the_cpus_bits(run, target):
    values = awkward()[120:140].contiguous()
    codes = torch.empty(values.shape, dtype=torch.uint8)
    scales = quantize.quantize(values, TARGETS[target], codes, torch.bfloat16)
    found = torch.empty_like(codes), torch.empty_like(scales)
    tile = dequantize.Tile(TARGETS[target], tuple(values.shape), {})
    run(values, tile, *found, torch.bfloat16, torch.finfo(torch.bfloat16).eps)
    assert_same(found[0], codes)
    assert_same(found[1], scales)
