import pytest
import torch
from safetensors.torch import load_file

import weight_loader as wl
from tests.support import ON_DOUBLE, SMOL, assert_same
from weight_loader.kernels import cast

pytestmark = pytest.mark.hub


def reference(repo_id):
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(repo_id, "model.safetensors"))


@pytest.mark.parametrize(
    "repo_id", [SMOL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
)
def test_real_models_load_as_safetensors_loads_them(repo_id):
    with wl.open(repo_id) as checkpoint:
        checkpoint.load(io="mmap")  # so that it is our code that fetches the model
        expected = reference(repo_id)
        for io in ("auto", "direct", "buffered", "mmap"):
            assert_same(checkpoint.load(io=io), expected)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)],
    ids=["as stored", "cast"],
)
@pytest.mark.parametrize("place", ["cuda:0", "cuda:1"])
def test_a_real_model_loads_onto_each_gpu(place, dtype, monkeypatch):
    if torch.device(place).index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    if ON_DOUBLE:
        monkeypatch.setattr(cast, "BLOCK", 1 << 17)  # the interpreter pays by the block
    expected = {name: tensor.to(dtype) for name, tensor in reference(SMOL).items()}
    with wl.open(SMOL) as checkpoint:
        model = checkpoint.load(device=place, dtype=dtype)
        assert {tensor.device for tensor in model.values()} == {torch.device(place)}
        assert_same(model, expected)
        assert_same(dict(checkpoint.stream(device=place, dtype=dtype, io="direct")), expected)
        for tensor in model.values():
            tensor.zero_()
        checkpoint.load_into(model)
        assert_same(model, expected)
