"""Names that torch's wrappers, or a version of transformers, have changed."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import weight_loader as wl
from tests.lora.handmade import Net, factors, fused, state, write_peft
from tests.lora.models import adapt, assert_close, logits, tiny
from tests.support import assert_same, randn, write_file
from tests.target.architectures import build

EXPERTS = "model.layers.{}.block_sparse_moe.experts.{}"


def compiled(model):
    model.up = torch.compile(model.up, backend="eager")
    return model


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("wrap", [compiled, lambda model: nn.ModuleDict({"module": model})])
@pytest.mark.parametrize("side", ["checkpoint", "model", "adapter"])
def test_torchs_wrappers_may_be_on_any_side(tmp_path, side, wrap, prefix):
    stored, model, tensors = Net(), Net(seed=1), factors(["up"])
    expected, up = (
        fused(state(stored), (tensors, 1)),
        "up._orig_mod" if wrap is compiled else "module.up",
    )
    checkpoint = wl.open(state(wrap(stored) if side == "checkpoint" else stored))
    if side == "adapter":
        tensors = {key.replace("up", up): value for key, value in tensors.items()}
    parameters, lora = dict(model.named_parameters()), write_peft(tmp_path, tensors)
    model = wrap(model) if side == "model" else model
    for part in [name.rpartition(".")[0] for name in checkpoint] if prefix else [None]:
        checkpoint.load_into(model, part, lora=lora)
    assert_same(parameters, expected)


def test_a_text_adapter_fits_the_multimodal_model_around_it(tmp_path):
    inside = {f"model.language_model.{name}": t for name, t in state(Net()).items()}
    adapter = write_peft(tmp_path, {f"model.{key}": t for key, t in factors().items()})
    expected = fused(state(Net()), (factors(), 1))
    assert_same(wl.load(inside, lora=adapter), dict(zip(inside, expected.values(), strict=True)))


@pytest.fixture
def mixture(tmp_path):
    (model := tiny("mixtral")).save_pretrained(tmp_path / "base", max_shard_size="10kB")
    return model, tmp_path / "base"


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_experts_are_stacked_as_a_model_is_filled_layer_by_layer(mixture, device, in_memory):
    model, base = mixture
    expected, checkpoint = state(model), wl.open(wl.load(base) if in_memory else base)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.model.layers.to(device)
    for prefix in (
        "model.layers.0",
        "model.layers.1",
        ["model.embed_tokens", "model.norm", "lm_head"],
    ):
        checkpoint.load_into(model, prefix)
    assert_same(state(model), expected)


def test_a_stack_is_filled_whole_or_not_at_all(mixture):
    model, base = mixture
    with pytest.raises(wl.MismatchError, match=r"leaves out .*experts\.1\."):
        wl.open(base).load_into(model, EXPERTS.format(0, 0))
    shifted = {name.replace("experts.1.", "experts.3."): t for name, t in wl.load(base).items()}
    with pytest.raises(wl.MismatchError, match=r"lacks .*gate_up_proj"):
        wl.open(shifted).load_into(model)


def test_an_adapter_on_single_experts_fits_their_stacks(mixture, tmp_path):
    (model, base), tensors = mixture, {}
    expected, before = state(model), state(model)
    for seed, (expert, part, rows) in enumerate([(0, "w1", 0), (0, "w3", 24), (2, "w3", 24)]):
        down, up, module = randn(2, 16, seed=seed), randn(24, 2), EXPERTS.format(1, expert)
        tensors |= {f"{module}.{part}.lora_A.weight": down, f"{module}.{part}.lora_B.weight": up}
        expected["model.layers.1.mlp.experts.gate_up_proj"][expert, rows : rows + 24] += (
            2 * up @ down
        )
    adapter = write_peft(tmp_path / "a", tensors)
    model.save_pretrained(stacked := tmp_path / "stacked", save_original_format=False)
    torch.testing.assert_close(wl.load(stacked, lora=adapter), expected)
    torch.testing.assert_close(state(wl.from_pretrained(stacked, lora=adapter)), expected)
    for options in ({}, {"base": base, "keep": "disk"}):
        swapper = wl.LoraSwapper(model, **options)
        swapper.add("a", adapter)
        swapper.activate("a")
        torch.testing.assert_close(state(model), expected)
        swapper.activate(None)
        assert_same(state(model), before)
    wl.open(base).load_into(model, lora=adapter)
    torch.testing.assert_close(state(model), expected)


def test_an_engines_views_of_single_experts_take_an_adapter_on_the_stacks(mixture, tmp_path):
    model, base = mixture
    fields = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    expected = logits(adapt(model, tmp_path / "a", **fields))
    swapper = wl.LoraSwapper(views := wl.load(base), base, slices={})
    swapper.add("a", tmp_path / "a")
    swapper.activate("a")
    assert_close(type(model).from_pretrained(None, config=model.config, state_dict=views), expected)


def test_a_classifiers_adapter_says_which_class_it_needs(tmp_path):
    (model := tiny("llama")).save_pretrained(base := tmp_path / "base")
    kind = pytest.importorskip("transformers").AutoModelForSequenceClassification
    classifier = kind.from_pretrained(base)
    adapt(classifier, adapter := tmp_path / "a", task_type="SEQ_CLS")
    with pytest.raises(wl.AdapterError, match=r"SEQ_CLS.*'score'.*model_class="):
        wl.from_pretrained(base, lora=adapter)
    config = type(model.config).from_pretrained(base, num_labels=5)
    with pytest.raises(wl.AdapterError, match="num_labels=2"):
        wl.from_pretrained(base, lora=adapter, model_class=kind, config=config)
    built = wl.from_pretrained(
        base, lora=adapter, model_class=kind, rename={"lm_head.weight": None}
    )
    wl.open(base).load_into(classifier, lora=adapter, rename={"lm_head.weight": None})
    trained = load_file(adapter / "adapter_model.safetensors")["base_model.model.score.weight"]
    assert_same(classifier.score.weight, trained)
    assert_same(state(built), state(classifier))
    assert_same(classifier.model.norm.weight, model.model.norm.weight)


def test_a_weight_that_transformers_permutes_is_filled_but_not_fused_as_stored(
    tmp_path, monkeypatch
):
    loading = pytest.importorskip("transformers.core_model_loading")
    steps = [loading.WeightConverter("wq.weight", "q_proj.weight", [loading.PermuteForRope()])]
    mapping = pytest.importorskip("transformers.conversion_mapping")
    monkeypatch.setattr(mapping, "get_model_conversion_mapping", lambda *_, **__: steps)
    (model := tiny("llama")).save_pretrained(base := tmp_path / "base")
    expected = logits(adapt(model, adapter := tmp_path / "a", target_modules=["q_proj"]))
    with pytest.raises(wl.AdapterError, match=r"q_proj.*use from_pretrained"):
        wl.load(base, lora=adapter)
    wl.open(base).load_into(model, lora=adapter)
    assert_close(model, expected)


def test_an_adapter_from_before_a_multimodal_model_was_renamed(tmp_path):
    (model := build("llava")).save_pretrained(tmp_path / "base", save_original_format=False)
    layer, down, up = "layers.0.self_attn.q_proj", randn(2, 32), randn(32, 2)
    names = {
        "language_model.model": "language_model",
        "vision_tower.vision_model.encoder": "vision_tower.encoder",
    }
    expected, tensors = state(model), {}
    for old, new in names.items():
        tensors |= {f"{old}.{layer}.lora_A.weight": down, f"{old}.{layer}.lora_B.weight": up}
        expected[f"model.{new}.{layer}.weight"] += 2 * up @ down
    adapter = write_peft(tmp_path / "a", state(tensors))
    torch.testing.assert_close(state(wl.from_pretrained(tmp_path / "base", lora=adapter)), expected)
    wl.open(tmp_path / "base").load_into(model, lora=adapter)
    torch.testing.assert_close(state(model), expected)


@pytest.mark.parametrize(
    "start",
    [
        *("module.base_model.model.", "_orig_mod.base_model.model."),
        *("base_model.model.module.", "base_model.model._orig_mod."),
    ],
)
def test_an_adapters_patterns_do_not_see_a_wrapper_that_came_later(tmp_path, start):
    write_peft(tmp_path, {}, alpha_pattern={"^up": 8, "^down": 8}, target_modules="up|down")
    write_file(tmp_path / "adapter_model.safetensors", {start + k: v for k, v in factors().items()})
    assert_same(wl.load(state(Net()), lora=tmp_path), fused(state(Net()), (factors(), 1), scale=4))


def test_an_adapter_of_a_model_that_peft_wrapped_twice(tmp_path):
    write_peft(tmp_path, {f"base_model.model.{key}": t for key, t in factors().items()})
    assert_same(wl.load(state(Net()), lora=tmp_path), fused(state(Net()), (factors(), 1)))


@pytest.mark.parametrize("side", ["checkpoint", "model"])
def test_experts_are_stacked_inside_torchs_wrappers(mixture, tmp_path, side):
    (model, base), module = mixture, f"{EXPERTS.format(1, 2)}.w2"
    down, up, expected = randn(2, 24), randn(16, 2), state(model)
    adapter = write_peft(
        tmp_path / "a", {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    )
    expected["model.layers.1.mlp.experts.down_proj"][2] += 2 * up @ down
    stored, wrapped = wl.load(base), model
    if side == "checkpoint":
        stored = {f"module._orig_mod.{name}": tensor for name, tensor in stored.items()}
    else:
        model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
        wrapped = nn.DataParallel(model)

    def check():
        torch.testing.assert_close(list(state(model).values()), list(expected.values()))

    swapper = wl.LoraSwapper(wrapped, write_file(tmp_path / "m.safetensors", stored), "disk")
    swapper.add("a", adapter)
    swapper.activate("a")
    check()
    for parameter in model.parameters():
        parameter.data.zero_()
    wl.open(stored).load_into(wrapped, lora=adapter)
    check()
