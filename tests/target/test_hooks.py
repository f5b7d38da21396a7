"""load_into takes what a strict load_state_dict takes, to the same values."""

import io

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weight_loader as wl
from tests.lora.handmade import state, write_peft
from tests.support import assert_same, randn, write_file


class WithNotes(nn.Linear):
    notes = torch.empty(0, dtype=torch.uint8)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


class Rescaling(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *rest):
        tensors[f"{prefix}weight"] *= tensors.pop(f"{prefix}gain")
        super()._load_from_state_dict(tensors, prefix, *rest)


class Versioned(nn.Linear):
    """Before version 2, its weight was stored negated."""

    _version = 2

    def _load_from_state_dict(self, tensors, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            tensors[f"{prefix}weight"] = -tensors[f"{prefix}weight"]
        super()._load_from_state_dict(tensors, prefix, metadata, *rest)


class Growing(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *rest):
        self.bias = nn.Parameter(torch.empty_like(tensors[f"{prefix}bias"]))
        super()._load_from_state_dict(tensors, prefix, *rest)


class ByHand(nn.Linear):
    def _load_from_state_dict(self, tensors, prefix, *_):
        self.weight.data.copy_(tensors[f"{prefix}kernel"].T)
        self.bias.data = tensors[f"{prefix}bias"]


def with_hook(before=None, after=None):
    def make():
        layer = nn.Linear(3, 2)
        if before:
            layer.register_load_state_dict_pre_hook(lambda _, t, prefix, *__: before(t, prefix))
        if after:
            layer.register_load_state_dict_post_hook(after)
        return layer

    return make


def transpose(tensors, prefix):
    tensors[f"{prefix}weight"] = tensors[f"{prefix}weight"].T


def derive_bias(layer, keys):
    layer.bias.data.copy_(layer.weight.sum(1))
    keys.missing_keys.clear()


def observer():
    return torch.ao.quantization.PerChannelMinMaxObserver()


LINEAR = {"weight": randn(2, 3), "bias": randn(2)}
NORM = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), randn(2))
CASES = {
    "extra state": (lambda: WithNotes(3, 2), LINEAR | {"_extra_state": torch.arange(5).byte()}),
    "its own method": (lambda: Rescaling(3, 2), LINEAR | {"gain": randn(1)}),
    "older names": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
        {"weight_g": randn(2, 1), "weight_v": randn(2, 3), "bias": randn(2)},
    ),
    "a default": (lambda: nn.BatchNorm1d(2), NORM),
    "other values under names that fit": (lambda: Versioned(3, 2), LINEAR),
    "another shape": (with_hook(transpose), LINEAR | {"weight": randn(3, 2)}),
    "a hook that reads the result": (with_hook(after=derive_bias), {"weight": randn(2, 3)}),
    "a new parameter": (lambda: Growing(3, 2), LINEAR | {"bias": randn(5)}),
    "its own copies": (lambda: ByHand(3, 2), {"kernel": randn(3, 2), "bias": randn(2)}),
    "a lazy module": (lambda: nn.LazyLinear(2), LINEAR),
    "resized buffers": (observer, {"eps": randn(1), "min_val": randn(4), "max_val": randn(4)}),
    "a wrapper": (lambda: checkpoint_wrapper(Versioned(3, 2)), LINEAR),
}


def between_plain_layers(make, tensors):
    stored = {f"{n}.{name}": t.clone() for n in (0, 2) for name, t in LINEAR.items()}
    stored |= {f"1.{name}": tensor.clone() for name, tensor in tensors.items()}
    return stored, *(nn.Sequential(nn.Linear(3, 2), make(), nn.Linear(3, 2)) for _ in "ab")


@pytest.mark.parametrize("prefixes", [[None], ["2", "1", "0"]])
@pytest.mark.parametrize("case", CASES)
def test_a_modules_own_loading_code_runs(tmp_path, case, prefixes):
    stored, model, expected = between_plain_layers(*CASES[case])
    expected.load_state_dict(state(stored))
    checkpoint = wl.open(write_file(tmp_path / "model.safetensors", stored))
    reports = [checkpoint.load_into(model, prefix) for prefix in prefixes]
    assert_same(state(model), state(expected))
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    assert not any(report.missing or report.unexpected for report in reports)
    assert {"1.weight", "1.min_val", "1.parametrizations.weight.original1"} & {
        name for report in reports for name in report.loaded
    }


@pytest.mark.parametrize("case", ["older names", "a default", "another shape", "its own method"])
def test_a_model_on_the_meta_device_runs_its_code_too(case):
    stored, model, expected = between_plain_layers(*CASES[case])
    expected.load_state_dict(state(stored))
    model[1].to("meta")
    wl.open(stored).load_into(model, device="cpu")
    assert_same(state(model), state(expected))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"other": randn(1)}, "has 'other'"),
        ({"1.other": randn(1)}, "has '1.other'"),
        ({"1.bias": None}, "lacks '1.bias'"),
        ({"1.bias": randn(7)}, r"'1.bias' .* shape \[7\]"),
        ({"1.bias": torch.ones(2, dtype=torch.int8)}, "never converted"),
    ],
)
def test_what_still_does_not_fit_is_refused_before_a_copy_is_made(change, words):
    stored, model, _ = between_plain_layers(*CASES["another shape"])
    before = state(model)
    checkpoint = wl.open({n: t for n, t in (stored | change).items() if t is not None})
    with pytest.raises(wl.MismatchError, match=words):
        checkpoint.load_into(model)
    assert_same(state(model), before)
    report = checkpoint.load_into(model, strict=False, skip_mismatch=True)
    assert report.missing + report.unexpected + report.mismatched == list(change)
    assert_same(model[1].weight, stored["1.weight"].T.contiguous())


@pytest.mark.parametrize("in_memory", [False, True])
def test_versions_and_extra_state_of_any_plain_kind_reach_their_modules(tmp_path, in_memory):
    saved, model = (nn.Sequential(Versioned(3, 2), WithNotes(3, 2)) for _ in "ab")
    plain = {"step": 3, "kinds": [None, "a", (torch.float16, b"\xff")], 7: torch.Size([2])}
    saved[1].notes = plain | {"amax": [randn(2)]}
    source = nn.ModuleDict({"net": saved}).state_dict()
    if not in_memory:
        torch.save({"epoch": 1, "state_dict": source}, source := tmp_path / "model.ckpt")
    wl.open(source).load_into(model, rename=lambda name: name.removeprefix("net."))
    assert_same(dict(model.named_parameters()), dict(saved.named_parameters()))
    assert_same(model[1].notes.pop("amax")[0], randn(2))
    assert model[1].notes == plain


def test_extra_state_of_a_class_is_refused_before_any_change(tmp_path):
    saved, model = WithNotes(3, 2), WithNotes(3, 2)
    saved.notes, before = io.BytesIO(b"notes"), state(model)
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    with pytest.raises(wl.CheckpointError, match=r"'_extra_state' in .*BytesIO.*torch.load"):
        wl.open(tmp_path).load_into(model)
    assert_same(state(model), before)


def test_a_tie_may_leave_a_module_that_loads_itself():
    stored, model, _ = between_plain_layers(with_hook(lambda *_: None), LINEAR)
    model[2].weight = model[1].weight
    with pytest.raises(wl.MismatchError, match=r"ties '1.weight' to '2.weight'"):
        wl.open(stored | {"2.weight": randn(2, 3, seed=5)}).load_into(model)
    del stored["1.weight"]
    assert "1.weight" in wl.open(stored).load_into(model).loaded
    assert_same(model[1].weight, LINEAR["weight"])


def test_an_adapter_is_fused_before_the_modules_code_runs(tmp_path):
    def rename(tensors, prefix):
        tensors[f"{prefix}weight"] = tensors.pop(f"{prefix}old.weight")

    tensors = {"old.weight": randn(2, 3), "bias": randn(2)}
    stored, model, expected = between_plain_layers(with_hook(rename), tensors)
    factors = {"1.old.lora_A.weight": randn(2, 3), "1.old.lora_B.weight": randn(2, 2)}
    expected.load_state_dict(wl.load(stored, lora=write_peft(tmp_path, factors)))
    wl.open(stored).load_into(model, lora=tmp_path)
    assert_same(state(model), state(expected))
    assert not torch.equal(model[1].weight, tensors["old.weight"])


def test_a_models_own_load_state_dict_may_mend_the_names():
    class Renaming(nn.Linear):
        def load_state_dict(self, tensors):
            return super().load_state_dict({k.lower(): v for k, v in tensors.items()})

    wl.open({k.upper(): v for k, v in LINEAR.items()}).load_into(model := Renaming(3, 2))
    assert_same(state(model), LINEAR)
    with pytest.raises(wl.MismatchError, match="bias"):
        wl.open({"WEIGHT": LINEAR["weight"]}).load_into(model)


def test_a_scalar_takes_a_vector_of_one_value():
    stored = NORM | {"num_batches_tracked": torch.tensor([7])}
    wl.open(stored).load_into(model := nn.BatchNorm1d(2))
    assert_same(model.num_batches_tracked, torch.tensor(7))


@pytest.mark.parametrize("case", ["another shape", "a hook that reads the result"])
def test_a_modules_own_code_fills_it_on_any_device(case, device):
    stored, model, expected = between_plain_layers(*CASES[case])
    expected.load_state_dict(state(stored))
    wl.open(stored).load_into(model.to(device))
    assert_same(state(model), state(expected))


def test_an_update_says_that_it_runs_no_hook():
    stored, model, _ = between_plain_layers(*CASES["other values under names that fit"])
    with pytest.warns(UserWarning, match="does not run the load hooks .* of '1'"):
        wl.LoraSwapper(model).update(stored)
    assert_same(state(model), {name: stored[name] for name in state(model)})
