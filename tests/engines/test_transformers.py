import json

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import state, write_peft
from tests.lora.models import TOKENS, adapt, assert_close, logits, tiny
from tests.sources.server import isolate, serving
from tests.support import SMOL, assert_same, randn, write_file
from weight_loader.execute import Executor

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


def edit_weights(folder, edit):
    tensors = state(safetensors.load_file(folder / "model.safetensors"))
    edit(tensors)
    write_file(folder / "model.safetensors", tensors)


def edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def check_against_transformers(source, monkeypatch, **options):
    """Returns the names of the parameters that are not our own tensors."""
    delivered, real = set(), Executor.load

    def recording(executor, moves, parsed):
        tensors = real(executor, moves, parsed)
        monkeypatch.setattr(Executor, "_alive", list(tensors.values()), raising=False)
        delivered.update(tensor.data_ptr() for tensor in tensors.values())
        return tensors

    monkeypatch.setattr(Executor, "load", recording)
    ours = wl.from_pretrained(source, **options)
    theirs = type(ours).from_pretrained(source, **options)
    assert_same(ours.state_dict(), theirs.state_dict())
    inputs = {"decoder_input_ids": TOKENS} if ours.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert_same(ours(TOKENS, **inputs).logits, theirs(TOKENS, **inputs).logits)
    assert ours.generation_config.to_diff_dict() == theirs.generation_config.to_diff_dict()
    assert ours.config.to_dict() == theirs.config.to_dict() and not ours.training
    return [name for name, p in ours.named_parameters() if p.data_ptr() not in delivered]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (SMOL, {}),
        ("openai-community/gpt2", {}),
        ("google-t5/t5-small", {}),
        ("google-t5/t5-small", {"dtype": torch.float16}),  # its `wo` stays in fp32
    ],
)
def test_real_models_equal_transformers_own_with_no_second_copy(source, options, monkeypatch):
    assert check_against_transformers(source, monkeypatch, **options) == []


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_only_restacked_experts_are_copied(tmp_path, monkeypatch, dtype):
    tiny("mixtral").save_pretrained(tmp_path, max_shard_size="20kB")
    copied = check_against_transformers(tmp_path, monkeypatch, dtype=dtype)
    assert len(copied) == 4 and all(".experts." in name for name in copied)


def test_an_old_folder_gives_its_dtype_by_the_weights_and_its_settings_by_the_config(
    tmp_path, monkeypatch
):
    tiny("llama", tied=True).half().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, dtype=None, max_length=77)
    model = wl.from_pretrained(tmp_path / "model.safetensors")
    assert (model.dtype, model.generation_config.max_length) == (torch.float16, 77)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generate(TOKENS, max_new_tokens=1).shape == (1, 9)


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w{}.weight"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("model.norm.weight"), r"lacks 'model\.norm\.weight'"),
        (lambda t: t.update({"model.norm.weight": randn(3)}), r"norm\.weight.*\[3\].*\[16\]"),
        (lambda t: t.update({"model.norm.weight": randn(16).char()}), "quantised"),
        (lambda t: t.pop(EXPERT.format(1)), "does not fit"),
        (lambda t: t.pop(EXPERT.format(2)), "does not fit"),
    ],
)
def test_a_missing_or_misshapen_weight_is_an_error(tmp_path, edit, cause):
    tiny("mixtral").save_pretrained(tmp_path)
    edit_weights(tmp_path, edit)
    with pytest.raises(wl.MismatchError, match=cause):
        wl.from_pretrained(tmp_path)


def test_code_that_a_checkpoint_names_is_never_used(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})
    assert type(wl.from_pretrained(tmp_path)) is transformers.LlamaForCausalLM
    for fields in ({"model_type": "own"}, {"architectures": ["Own"]}, {"architectures": None}):
        edit_config(tmp_path, **fields)
        with pytest.raises(wl.CheckpointError, match=r"config\.json"):
            wl.from_pretrained(tmp_path)


def test_an_untied_model_survives_saving_and_tie_weights(tmp_path):
    model = tiny("llama", tied=True)
    expected = logits(adapt(model, tmp_path / "adapter", target_modules=["lm_head"]))
    model.save_pretrained(tmp_path / "base")
    fused = wl.from_pretrained(tmp_path / "base", lora=tmp_path / "adapter")
    fused.tie_weights()
    fused.save_pretrained(tmp_path / "out")
    assert_close(type(model).from_pretrained(tmp_path / "out"), expected)


def test_t5s_shared_embedding_is_untied_without_changing_its_output_scale(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    kind = transformers.T5ForConditionalGeneration
    model = kind(kind.config_class(vocab_size=40, **sizes)).eval()
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    oracle = adapt(model, adapter, target_modules=["q", "lm_head"])
    model.save_pretrained(base)
    loaded = kind.from_pretrained(None, config=model.config, state_dict=wl.load(base, lora=adapter))
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    for fused in (loaded, wl.from_pretrained(base, lora=adapter)):
        assert (fused(**inputs).logits - oracle(**inputs).logits).abs().max() < 1e-3


def test_an_adapter_on_single_experts_is_fused_before_they_are_stacked(tmp_path):
    model, module = tiny("mixtral"), EXPERT.format(2).removesuffix(".weight")
    model.save_pretrained(tmp_path / "base")
    down, up = randn(2, 24), randn(16, 2)
    tensors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    fused = wl.from_pretrained(tmp_path / "base", lora=write_peft(tmp_path / "adapter", tensors))
    model.model.layers[0].mlp.experts.down_proj.data[1] += 2 * up @ down
    torch.testing.assert_close(fused.state_dict(), model.state_dict())


def test_a_quantised_weight_takes_no_adapter(tmp_path):
    model, name = tiny("llama"), "model.layers.0.self_attn.q_proj.weight"
    adapt(model, tmp_path / "adapter")
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda t: t.update({name: t[name].to(torch.float8_e4m3fn)}))
    edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    with pytest.raises(wl.AdapterError, match=r"q_proj.*quantised"):
        wl.from_pretrained(tmp_path, lora=tmp_path / "adapter")


def test_the_model_is_built_on_the_device_with_its_adapter(tmp_path, device):
    model, tensors = tiny("llama", tied=True, num_hidden_layers=1), {}
    model.save_pretrained(tmp_path / "base")
    expected = state(model)
    for module in ("lm_head", "model.layers.0.mlp.up_proj"):
        weight = expected[f"{module}.weight"]
        down, up = randn(2, weight.shape[1]), randn(len(weight), 2)
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        weight += 2 * up @ down
    adapter = write_peft(tmp_path / "adapter", tensors)
    fused = wl.from_pretrained(tmp_path / "base", device=device, lora=adapter)
    assert {tensor.device for tensor in [*fused.parameters(), *fused.buffers()]} == {device}
    torch.testing.assert_close(state(fused), expected)


def test_a_model_and_its_adapter_come_from_a_web_server(tmp_path, monkeypatch):
    model = tiny("llama", tied=True)
    expected = logits(adapt(model, tmp_path / "www/adapter", target_modules=["lm_head"]))
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path / "www/base")
    isolate(monkeypatch, tmp_path)
    with serving(tmp_path / "www") as server:
        fused = wl.from_pretrained(f"{server.url}/base", lora=f"{server.url}/adapter")
    assert_close(fused, expected)
    assert fused.generation_config.max_length == 77


def overlaid(folder, tensors):
    return wl.from_pretrained(folder, overlays=write_file(folder.parent / "o.safetensors", tensors))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_an_overlay_wins_with_or_without_the_wrappers_prefix(tmp_path, prefix):
    model, base, name = tiny("gpt2", tied=True), tmp_path / "base", "ln_f.weight"
    model.save_pretrained(base)
    if prefix:
        edit_weights(base, lambda t: t.update({k.removeprefix(prefix): t.pop(k) for k in list(t)}))
    expected = state(model) | {f"transformer.{name}": randn(16)}
    assert_same(state(overlaid(base, {prefix + name: randn(16)})), expected)
    with pytest.raises(wl.MismatchError, match=r"ln_f\.weight' in .* and .*ln_f\.weight' in"):
        overlaid(base, {name: randn(16), f"transformer.{name}": randn(16)})
    with pytest.raises(wl.MismatchError, match=r"o\.safetensors holds 'ln_g\.weight'"):
        overlaid(base, {"ln_g.weight": randn(16)})


@pytest.mark.parametrize("stored", ["once", "shared", "equal", "different"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_an_overlay_on_one_tied_name_reaches_the_other(tmp_path, name, stored):
    model, base, new = tiny("llama", tied=True), tmp_path / "base", randn(40, 16)
    model.save_pretrained(base)
    tensors = model.state_dict() if stored == "shared" else state(model)
    if stored == "different":
        tensors["lm_head.weight"] += 1
    if stored != "once":
        (base / "model.safetensors").unlink()
        torch.save(tensors, base / "pytorch_model.bin")
    names = [name] if stored == "different" else ["lm_head.weight", "model.embed_tokens.weight"]
    assert_same(state(overlaid(base, {name: new})), state(tensors) | dict.fromkeys(names, new))


def test_an_overlay_replaces_a_stack_of_experts_or_one_of_them(tmp_path):
    model, base = tiny("mixtral"), tmp_path / "base"
    model.save_pretrained(base)
    other = {name: tensor + 1 for name, tensor in state(model).items()}
    assert_same(state(overlaid(base, other)), other)
    expected = state(model)
    expected["model.layers.0.mlp.experts.down_proj"][1] = new = randn(16, 24)
    for name in (EXPERT.format(2), EXPERT.format(2).removeprefix("model.")):
        assert_same(state(overlaid(base, {name: new})), expected)


def test_unused_tensors_warn_and_missing_ones_raise_before_any_read(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda t: t.update({"extra.weight": randn(2)}))
    with pytest.warns(UserWarning, match=rf"{tmp_path.name} holds 'extra\.weight'"):
        wl.from_pretrained(tmp_path)
    edit_weights(tmp_path, lambda t: t.pop("lm_head.weight"))
    monkeypatch.delattr(Executor, "load")
    with pytest.raises(wl.MismatchError, match=r"lacks 'lm_head\.weight'"):
        wl.from_pretrained(tmp_path)


def test_options_that_cannot_work_say_what_does(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="use dtype="):
        wl.from_pretrained(tmp_path, torch_dtype="auto")
    with pytest.raises(ValueError, match=r"float8.*bfloat16"):
        wl.from_pretrained(tmp_path, dtype=torch.float8_e4m3fn)


def test_an_overlay_on_a_split_tensor_must_cover_all_of_it(tmp_path):
    kind, base = transformers.NomicBertModel, tmp_path / "base"
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = kind(kind.config_class(vocab_size=40, num_hidden_layers=1, **sizes))
    model.save_pretrained(base)
    other = {name: tensor + 1 for name, tensor in state(model).items()}
    assert_same(state(overlaid(base, other)), other)
    with pytest.raises(wl.MismatchError, match=r"k_proj.*Wqkv"):
        overlaid(base, {name: tensor for name, tensor in other.items() if "k_proj" in name})


def test_the_weights_that_the_config_names_are_loaded(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    newer = {name: tensor + 1 for name, tensor in state(tiny("llama")).items()}
    (tmp_path / "sub").mkdir()
    write_file(tmp_path / "sub/new.safetensors", newer, {"format": "pt"})
    edit_config(tmp_path, transformers_weights="sub/new.safetensors")
    assert_same(state(transformers.LlamaForCausalLM.from_pretrained(tmp_path)), newer)
    assert_same(state(wl.from_pretrained(tmp_path)), newer)
    edit_config(tmp_path, transformers_weights="../new.safetensors")
    with pytest.raises(wl.CheckpointError, match="outside its folder"):
        wl.from_pretrained(tmp_path)


def test_an_adapter_in_the_models_folder_is_pointed_out(tmp_path, recwarn):
    (model := tiny("llama")).save_pretrained(tmp_path)
    adapted = adapt(model, tmp_path, target_modules=["q_proj"])
    with pytest.warns(UserWarning, match="also holds an adapter"):
        assert_same(state(wl.from_pretrained(tmp_path)), state(model))
    assert_close(wl.from_pretrained(tmp_path, lora=tmp_path), logits(adapted))
    assert_same(state(wl.from_pretrained(tmp_path, lora=None)), state(model))
    assert not [warning for warning in recwarn if "adapter" in str(warning.message)]


def test_a_gap_in_the_experts_numbers_does_not_shift_them(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    with pytest.raises(wl.MismatchError, match=r"lacks '.*experts\.1\.w"):
        wl.from_pretrained(tmp_path, rename=lambda name: name.replace("experts.1.", "experts.3."))


@pytest.mark.parametrize("fields", [{"hidden_act": "zz"}, {"architectures": ["GPT2LMHeadModel"]}])
def test_a_config_that_builds_no_model_is_named(tmp_path, fields):
    tiny("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    with pytest.raises(wl.CheckpointError, match=r"cannot build.*config\.json"):
        wl.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"attn_implementation": "eager"},
        {"subfolder": "draft"},
        {"variant": "fp16"},
        {"variant": "small"},
        {"device_map": "cpu"},
        {"device_map": "auto"},
        {"device_map": {"model": "cpu", "lm_head": "cpu"}},
    ],
    ids=str,
)
def test_transformers_everyday_arguments(tmp_path, arguments):
    tiny("llama", num_hidden_layers=1).save_pretrained(tmp_path / "draft")
    (model := tiny("llama")).save_pretrained(tmp_path)
    model.half().save_pretrained(tmp_path, variant="fp16")
    model.bfloat16().save_pretrained(tmp_path, variant="small", max_shard_size="5kB")
    ours = wl.from_pretrained(tmp_path, dtype="float32", **arguments)
    theirs = type(model).from_pretrained(tmp_path, dtype="float32", **arguments)
    assert_same(state(ours), state(theirs))
    assert ours.config._attn_implementation == theirs.config._attn_implementation


def test_the_caller_may_choose_the_config_and_the_class(tmp_path):
    (model := tiny("llama", tied=True)).save_pretrained(tmp_path)
    changed = tiny("llama", tied=True, rms_norm_eps=0.5)
    assert_close(wl.from_pretrained(tmp_path, config=changed.config), logits(changed))
    for kind in (transformers.AutoModel, transformers.LlamaModel):
        assert_same(state(wl.from_pretrained(tmp_path, model_class=kind)), state(model.model))
    for name in ("FSDPLlamaForCausalLM", "LLaMAForCausalLM"):
        edit_config(tmp_path, architectures=[name])
        assert type(wl.from_pretrained(tmp_path)) is type(model)
    with pytest.raises(wl.CheckpointError, match="no variant 'fp16'"):
        wl.from_pretrained(tmp_path, variant="fp16")


def test_a_checkpoint_that_was_saved_in_torchs_wrappers_loads(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda t: t.update({f"module._orig_mod.{k}": t.pop(k) for k in list(t)}))
    assert_same(state(wl.from_pretrained(tmp_path)), state(model))


def test_a_trainers_own_subclass_gives_way_to_the_class_for_its_task(tmp_path):
    (model := tiny("llama")).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["PackedLlamaForCausalLM"])
    with pytest.warns(UserWarning, match="so LlamaForCausalLM is used"):
        assert_same(state(wl.from_pretrained(tmp_path)), state(model))
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.PackedLlamaForCausalLM"})
    with pytest.raises(wl.CheckpointError, match="no code from a checkpoint"):
        wl.from_pretrained(tmp_path)
