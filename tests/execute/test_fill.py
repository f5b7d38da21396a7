import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.support import assert_same, layers, randn, write_file


class Tiny(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.register_buffer("steps", torch.tensor(0))
        if tied:
            self.head.weight = self.embed.weight


STORED = {
    name: randn(*tensor.shape, seed=seed) if tensor.dim() else torch.tensor(7)
    for seed, (name, tensor) in enumerate(Tiny().state_dict().items())
    if name != "head.weight"
}
FILLED = STORED | {"head.weight": STORED["embed.weight"]}


@pytest.fixture
def opened(tmp_path):
    return lambda tensors=STORED: wl.open(write_file(tmp_path / "m.safetensors", tensors))


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def test_a_model_is_filled_in_place_in_its_own_dtypes(opened, device):
    model = Tiny().to(device)
    model.blocks[0].half()
    before = {name: (t.data_ptr(), t._version) for name, t in model.state_dict().items()}
    report = opened().load_into(model)
    state = model.state_dict()
    assert_same(state, {name: t.to(state[name].dtype) for name, t in FILLED.items()})
    assert all(t.data_ptr() == before[n][0] and t._version > before[n][1] for n, t in state.items())
    assert sorted(report.loaded) == sorted(FILLED)
    assert report.missing == report.unexpected == report.mismatched == []


def test_views_are_filled_and_their_neighbours_left_alone(opened, device):
    packed = torch.zeros(12, 9, device=device)
    views = {"embed.weight": packed[1:11, 1:5], "blocks.0.weight": packed[:4, 5:].T}
    views["blocks.0.bias"] = packed[11, 3:7]
    opened().load_into(views, names=list(views))
    expected = torch.zeros(12, 9)
    expected[1:11, 1:5], expected[:4, 5:] = STORED["embed.weight"], STORED["blocks.0.weight"].T
    expected[11, 3:7] = STORED["blocks.0.bias"]
    assert_same(packed, expected)


def test_a_model_made_in_inference_mode_or_compiled_is_filled(opened, device):
    with torch.inference_mode():
        model = Tiny().to(device)
    opened().load_into(model)
    assert_same(model.state_dict(), FILLED)
    wrapper = nn.Module()
    wrapper._orig_mod = Tiny()  # as torch.compile wraps it
    opened().load_into(wrapper)
    assert_same(wrapper._orig_mod.state_dict(), FILLED)


def test_a_meta_model_gets_new_tensors_and_stays_tied(opened, device):
    with torch.device("meta"):
        model = Tiny()
    model.blocks[1].requires_grad_(False)
    opened().load_into(model, device=device, dtype=torch.bfloat16)
    assert_same(model.state_dict(), {n: t.bfloat16() if t.dim() else t for n, t in FILLED.items()})
    assert model.head.weight is model.embed.weight and model.head.weight.device == device
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False, False]


def test_a_buffer_that_would_stay_on_meta_is_an_error(opened):
    with torch.device("meta"):
        model = Tiny()
        model.register_buffer("angles", torch.ones(2), persistent=False)
    with pytest.raises(wl.MismatchError, match="leave 'angles' on the meta device"):
        opened().load_into(model)
    assert model.embed.weight.is_meta
    opened().load_into(model, "blocks")
    assert_same(model.blocks[0].weight, STORED["blocks.0.weight"])


@pytest.mark.parametrize("option", [{"dtype": torch.float16}, {"device": "cpu"}])
def test_dtype_and_device_need_a_meta_tensor(opened, option):
    with pytest.raises(ValueError, match="meta"):
        opened().load_into(Tiny(), **option)


def test_tied_weights_load_from_either_name_or_from_both_if_they_agree(opened):
    for names in (["head.weight"], ["head.weight", "embed.weight"]):
        stored = {
            n: t.clone() for n, t in FILLED.items() if n in names or "blocks" in n or n == "steps"
        }
        opened(stored).load_into((model := Tiny()).state_dict())
        assert_same(model.state_dict(), FILLED)


MISFITS = {
    "ties 'embed.weight' to 'head.weight'": {"head.weight": torch.ones(10, 4)},
    r"has 'blocks.2.bias', which the model lacks": {"blocks.2.bias": torch.ones(4)},
    r"lacks 'blocks.1.bias'": {"blocks.1.bias": None},
    r"'blocks.1.bias' in .*m.safetensors has shape \[1\]": {"blocks.1.bias": torch.ones(1)},
    "is float8_e4m3fn.*quantised": {"blocks.1.bias": torch.ones(4).to(torch.float8_e4m3fn)},
    "is int8.*quantised": {"blocks.1.bias": torch.ones(4, dtype=torch.int8)},
    "'steps'.*is float32": {"steps": torch.tensor(1.0)},
    "cannot hold its values": {"steps": torch.tensor(2**63, dtype=torch.uint64)},
}


@pytest.mark.parametrize("cause", MISFITS)
def test_a_misfit_is_found_before_anything_is_written(opened, cause):
    model = Tiny()
    before = snapshot(model)
    stored = {name: t for name, t in (STORED | MISFITS[cause]).items() if t is not None}
    with pytest.raises(wl.MismatchError, match=cause):
        opened(stored).load_into(model)
    assert_same(model.state_dict(), before)


def test_integers_widen(opened):
    opened(STORED | {"steps": torch.tensor(7, dtype=torch.int32)}).load_into(model := Tiny())
    assert_same(model.state_dict(), FILLED)


def test_a_lenient_load_reports_what_it_passed_over(opened):
    model = Tiny(tied=False)
    before = snapshot(model)
    stored = STORED | {"extra": torch.ones(1), "blocks.0.bias": torch.ones(9)}
    report = opened(stored).load_into(model, strict=False, skip_mismatch=True)
    assert (report.missing, report.unexpected) == (["head.weight"], ["extra"])
    assert report.mismatched == ["blocks.0.bias"]
    assert_same(model.state_dict(), before | {name: STORED[name] for name in report.loaded})
    assert len(report.loaded) == len(STORED) - 1


def test_strict_covers_the_selection_alone(opened):
    partial = opened({name: t for name, t in STORED.items() if name != "blocks.1.bias"})
    assert partial.load_into(Tiny(), "blocks.0").loaded == ["blocks.0.bias", "blocks.0.weight"]
    assert partial.load_into(Tiny(), names="blocks.1.weight").missing == []
    with pytest.raises(wl.MismatchError, match=r"lacks 'blocks\.1\.bias'"):
        partial.load_into(Tiny(), "blocks.1")

    def unwrap(name):
        return name.removeprefix("blocks.")

    assert partial.load_into(Tiny().blocks, "blocks.0", rename=unwrap).missing == []
    with pytest.raises(wl.MismatchError, match=r"lacks '1\.bias'"):
        partial.load_into(Tiny().blocks, "blocks", rename=unwrap)


def test_a_destination_that_a_write_would_miss_is_refused(checkpoint):
    with pytest.raises(wl.MismatchError, match="expanded"):
        checkpoint.load_into({"norm.weight": torch.zeros(1).expand(32)}, "norm")
    with pytest.raises(wl.MismatchError, match="share memory"):
        checkpoint.load_into({"embed.weight": torch.zeros(81).unfold(0, 32, 1)}, "embed")
    with pytest.raises(wl.MismatchError, match="lazy"):
        checkpoint.load_into({"norm.weight": nn.UninitializedParameter()}, "norm")
    model = nn.ModuleDict({"norm": nn.RMSNorm(32)})
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update({n: t.clone() for n, t in state.items()})
    )
    with pytest.raises(wl.MismatchError, match="a copy"):
        checkpoint.load_into(model, "norm")


def test_a_predicate_also_covers_what_the_checkpoint_lacks(opened):
    partial = opened({name: t for name, t in STORED.items() if name != "blocks.1.bias"})
    assert partial.load_into(Tiny(), names=lambda info: "weight" in info.name).missing == []
    with pytest.raises(wl.MismatchError, match=r"lacks 'blocks\.1\.bias', which"):
        partial.load_into(Tiny(), names=lambda info: len(info.shape) == 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_views_may_touch_or_interleave_but_not_overlap(opened, device, axis):
    names, packed = ["blocks.0.weight", "blocks.1.weight"], torch.zeros(8, 8, device=device)

    def views(second_at):
        block = packed.narrow(1 - axis, 0, 4)
        return {
            name: block.narrow(axis, at, 4) for name, at in zip(names, (0, second_at), strict=True)
        }

    with pytest.raises(wl.MismatchError, match="overlap"):
        opened().load_into(views(3), names=names)
    assert not packed.cpu().any()
    opened().load_into(views(4), names=names)
    assert_same(views(4), {name: STORED[name] for name in names})


def test_each_rank_fills_its_part(checkpoint, device):
    parts = {"embed.weight": (slice(25, 50),), "layers.0.weight": (slice(None), slice(8, 16))}
    expected = {name: layers(12)[name][part] for name, part in parts.items()}
    model = {name: torch.empty(t.shape, device=device) for name, t in expected.items()}
    checkpoint.load_into(model, names=list(parts), slices=parts)
    assert_same(model, {name: tensor.float() for name, tensor in expected.items()})
