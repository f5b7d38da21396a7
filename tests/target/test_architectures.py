"""An all-linear PEFT adapter, through every call, on many of transformers' architectures.

A sample runs by default. `make test-architectures` runs them all.
"""

import copy
import os

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import state
from tests.lora.models import TOKENS, adapt
from tests.support import assert_same
from tests.target.architectures import build
from weight_loader.cli import verify

pytest.importorskip("transformers")

SAMPLE = ["mixtral", "gemma3", "nomic_bert"]
OTHERS = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi", "phi3", "gpt2", "gpt_neox", "opt"),
    *("bloom", "falcon", "olmo2", "cohere", "starcoder2", "granite", "bert", "t5", "bart"),
    *("qwen2_moe", "qwen3_moe", "olmoe", "dots1", "gpt_oss", "granitemoe", "glm4_moe"),
    *("deepseek_v3", "ernie4_5_moe", "hunyuan_v1_moe", "minimax_m2", "qwen3_next", "flex_olmo"),
    *("llava", "paligemma", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
]


def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=TOKENS, **more).logits


@pytest.mark.parametrize("kind", SAMPLE + OTHERS * bool(os.environ.get("EVERY_ARCHITECTURE")))
def test_every_call_takes_the_adapter_and_matches_peft(tmp_path, kind):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    (made := build(kind)).save_pretrained(base)
    model = type(made).from_pretrained(base)
    stacks = {
        ".".join(n.split(".")[-2:])
        for n, p in model.named_parameters()
        if "experts." in n and p.dim() == 3
    }
    oracle = adapt(
        model, adapter, target_modules="all-linear", target_parameters=sorted(stacks) or None
    )
    before, expected = state(model), outputs(oracle)
    assert (outputs(model) - expected).abs().max() > 1e-2

    def check(fused):
        torch.testing.assert_close(outputs(fused), expected, rtol=1e-3, atol=1e-3)

    check(reference := wl.from_pretrained(base, lora=adapter))
    tensors = wl.load(base, lora=adapter)
    wl.convert(base, tmp_path / "out", lora=adapter)
    verify.command(str(base), [str(adapter)])
    filled = copy.deepcopy(model)
    for parameter in filled.parameters():
        parameter.data.fill_(7)
    wl.open(base).load_into(filled, lora=adapter)
    # As in vLLM, which holds views under the checkpoint's names.
    in_engine = wl.LoraSwapper(views := wl.load(base), base, slices={})
    in_engine.add("a", adapter)
    in_engine.activate("a")
    for fused in (
        type(model).from_pretrained(None, config=model.config, state_dict=views),
        type(model).from_pretrained(None, config=model.config, state_dict=tensors),
        type(model).from_pretrained(tmp_path / "out"),
        filled,
    ):
        check(fused)
        torch.testing.assert_close(state(fused), state(reference))  # a vision tower's too
    for keep in ("device", "host", "disk"):
        swapper = wl.LoraSwapper(model, base, keep)
        swapper.add("a", adapter)
        swapper.activate("a")
        check(model)
        swapper.activate(None)
        assert_same(state(model), before)
