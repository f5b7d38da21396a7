import json
import warnings

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import state
from tests.lora.models import TOKENS, adapt, assert_close, logits, tiny
from tests.support import assert_same

EMBEDDING = "model.embed_tokens.weight"


def saved(folder, **fields):
    """A tied model, its checkpoint, an adapter for it, and PEFT's result."""
    model = tiny("llama", tied=True)
    model.save_pretrained(folder / "base")
    oracle = adapt(model, folder / "a", **fields or {"target_modules": ["embed_tokens"]})
    return model, folder / "base", folder / "a", oracle


@pytest.mark.parametrize("slices", [None, {}])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_dict_that_hides_its_tied_head_is_refused(tmp_path, target, slices):
    model, base, adapter, _ = saved(tmp_path, target_modules=[target])
    views, before = dict(model.named_parameters()), state(model)
    with pytest.raises(wl.AdapterError, match="are tied"):
        wl.LoraSwapper(views, base, slices=slices).add("a", adapter)
    with pytest.raises(wl.AdapterError, match="are tied"):
        wl.open(base).load_into(views, lora=adapter, slices=slices)
    assert_same(state(model), before)


def test_such_a_dict_takes_an_adapter_that_changes_both_alike(tmp_path):
    model, base, adapter, oracle = saved(
        tmp_path, target_modules=["q_proj"], trainable_token_indices=[5]
    )
    swapper = wl.LoraSwapper(dict(model.named_parameters()), base)
    swapper.add("a", adapter)
    swapper.activate("a")
    assert_close(model, logits(oracle))


def test_a_first_pipeline_stage_needs_no_head(tmp_path):
    _, base, adapter, _ = saved(tmp_path)
    expected = wl.from_pretrained(base, lora=adapter).state_dict()[EMBEDDING]
    stage = ["model.embed_tokens", "model.layers.0"]
    swapper = wl.LoraSwapper(views := wl.load(base, stage), base, slices={})
    swapper.add("a", adapter)
    swapper.activate("a")
    assert_same(views[EMBEDDING], expected)
    wl.open(base).load_into(views := wl.load(base, stage), stage, lora=adapter, slices={})
    assert_same(views[EMBEDDING], expected)


def test_with_no_base_a_dict_without_a_head_gets_a_warning(tmp_path):
    model, _, adapter, _ = saved(tmp_path)
    with pytest.warns(UserWarning, match="has no head"):
        wl.LoraSwapper(dict(model.named_parameters())).add("a", adapter)


def test_a_head_that_is_not_stored_is_tied_and_only_load_and_stream_warn(tmp_path):
    model = tiny("gpt2", tied=True)
    model.save_pretrained(base := tmp_path / "base")
    expected = logits(adapt(model, adapter := tmp_path / "a", target_modules=["wte"]))
    config = json.loads((base / "config.json").read_text()) | {"transformers_version": "5.0.0"}
    del config["tie_word_embeddings"]
    (base / "config.json").write_text(json.dumps(config))
    for read in (wl.open(base).load, wl.open(base).stream):
        with pytest.warns(UserWarning, match="untied model"):
            tensors = dict(read(lora=adapter))
        assert torch.equal(tensors["lm_head.weight"], model.lm_head.weight)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        wl.load(base, "transformer.h", lora=adapter)
        wl.convert(base, tmp_path / "out", lora=adapter)
    assert_close(type(model).from_pretrained(tmp_path / "out"), expected)


@pytest.mark.parametrize("kind", ["Bart", "T5"])
def test_an_untied_encoder_decoder_stays_so_and_keeps_its_outputs(tmp_path, kind):
    """T5 also scales its output by the flag that says whether its head is tied."""
    transformers = pytest.importorskip("transformers")
    sizes = {
        "Bart": {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 8,
            "decoder_ffn_dim": 8,
        },
        "T5": {"num_layers": 1, "d_ff": 8, "d_kv": 4, "num_heads": 2},
    }[kind]
    kind = getattr(transformers, f"{kind}ForConditionalGeneration")
    model = kind(kind.config_class(vocab_size=40, d_model=16, **sizes)).eval()
    model.save_pretrained(base := tmp_path / "base")

    def outputs(model):
        return model(input_ids=TOKENS, decoder_input_ids=TOKENS).logits

    expected = outputs(adapt(model, adapter := tmp_path / "a", target_modules=["lm_head"]))
    wl.convert(base, tmp_path / "converted", lora=adapter)
    wl.open(base).load_into(model, lora=adapter)
    model.tie_weights()
    model.save_pretrained(tmp_path / "saved")
    for result in (model, *(kind.from_pretrained(tmp_path / n) for n in ("converted", "saved"))):
        torch.testing.assert_close(outputs(result), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("Bert", {"target_modules": ["word_embeddings"]}),
        ("Bert", {"target_modules": ["query"], "modules_to_save": ["cls"]}),
        ("Albert", {"target_modules": ["decoder"]}),
    ],
)
def test_a_masked_model_keeps_the_bias_that_is_tied_with_its_head(tmp_path, kind, fields):
    kind = getattr(pytest.importorskip("transformers"), f"{kind}ForMaskedLM")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = kind(kind.config_class(vocab_size=20, num_hidden_layers=1, **sizes)).eval()
    model.get_output_embeddings().bias.data.normal_()
    model.save_pretrained(base := tmp_path / "base")
    expected = logits(adapt(model, adapter := tmp_path / "a", **fields))
    wl.convert(base, tmp_path / "out", lora=adapter)
    wl.open(base).load_into(model, lora=adapter)
    for fused in (
        model,
        kind.from_pretrained(tmp_path / "out"),
        wl.from_pretrained(base, lora=adapter),
    ):
        assert_close(fused, expected)
