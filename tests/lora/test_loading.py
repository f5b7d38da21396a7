"""`lora=` on load, stream, plan and load_into: binding, mixing and ties."""

import itertools
import json

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import Net, assert_near, factors, fused, state, write_peft
from tests.support import assert_same, randn, write_file
from weight_loader.lora.report import describe
from weight_loader.plan.options import parse_options
from weight_loader.survival import check_fit

A, HEAD, BASE = factors(), factors(("lm_head",)), state(Net())


def checkpoint(folder, tensors=BASE, **config):
    (folder := folder / "base").mkdir(exist_ok=True)
    write_file(folder / "model.safetensors", tensors)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return wl.open(folder)


def test_load_stream_and_load_into_cast_and_fuse_with_one_rounding(tmp_path, device):
    base, adapter = checkpoint(tmp_path), write_peft(tmp_path / "a", A)
    expected = {name: tensor.bfloat16() for name, tensor in fused(BASE, (A, 0.5)).items()}
    options = {"lora": {adapter: 0.5}, "dtype": "bf16", "device": device}
    assert_same(base.load(**options), expected)
    assert_same(dict(base.stream(**options)), expected)
    assert base.plan(**options).output_bytes == sum(t.nbytes for t in expected.values())
    model = Net(seed=1).bfloat16().to(device)
    base.load_into(model, lora={adapter: 0.5})
    assert_same(state(model), expected)


def test_a_selection_takes_its_share_of_an_adapter_that_is_checked_whole(tmp_path):
    tensors = factors(dora=True)
    base, adapter = checkpoint(tmp_path), write_peft(tmp_path / "a", tensors, use_dora=True)
    part = {"down.weight": (slice(2, 9), slice(5, 30))}
    loaded = base.load(names=list(part), slices=part, lora=adapter, rename=str.upper, io="mmap")
    assert_near(loaded, {"DOWN.WEIGHT": fused(BASE, (tensors, 1))["down.weight"][2:9, 5:30]})
    lacking = checkpoint(tmp_path, {n: t for n, t in BASE.items() if not n.startswith("up")})
    with pytest.raises(wl.AdapterError, match="no module 'up'"):
        lacking.load("down", lora=adapter)


def test_a_mix_has_the_same_bits_in_any_order_and_in_a_swapper(tmp_path):
    base, mix, model = checkpoint(tmp_path), [], Net()
    swapper = wl.LoraSwapper(model)
    for seed in range(3):
        tensors = {name: randn(*tensor.shape, seed=seed) for name, tensor in A.items()}
        mix.append((write_peft(tmp_path / str(seed), tensors), 0.3 + seed))
        swapper.add("zyx"[seed], mix[-1][0])
    swapper.activate({"zyx"[seed]: 0.3 + seed for seed in range(3)})
    for order in itertools.permutations(mix):
        assert_same(base.load(lora=dict(order)), state(model))


def test_strengths_are_checked_and_zero_drops_an_adapter(tmp_path):
    base = checkpoint(tmp_path)
    adapter = write_peft(tmp_path / "a", {"up.bias": randn(32)}, modules_to_save=["up"])
    assert_same(base.load(lora={adapter: 0}), BASE)
    assert_same(base.load(lora={adapter: 0.1}), BASE | {"up.bias": randn(32)})
    with pytest.raises(ValueError, match="finite"):
        base.load(lora={adapter: float("inf")})
    for wrong in ({adapter: "1"}, [adapter], 3):
        with pytest.raises(TypeError):
            base.load(lora=wrong)


def rows(*indices):
    tensors = {"embed.token_adapter.trainable_tokens_delta": randn(len(indices), 16)}
    return tensors, {"trainable_token_indices": list(indices)}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ((factors(dora=True), {"use_dora": True}), (A, {}), "DoRA"),
        (*[({"up.bias": randn(32)}, {"modules_to_save": ["up"]})] * 2, "more than one replaces"),
        (rows(1, 2), rows(2, 3), "same row"),
        (rows(1), (factors(("embed",)), {}), "some of its rows"),
    ],
)
def test_a_mix_with_no_one_meaning_is_refused(tmp_path, first, second, cause):
    mix = {write_peft(tmp_path / n, t, **c): 1 for n, (t, c) in {"a": first, "b": second}.items()}
    with pytest.raises(wl.AdapterError, match=cause):
        checkpoint(tmp_path).load(lora=mix)


def test_adapters_that_set_different_rows_mix(tmp_path):
    mix = {write_peft(tmp_path / str(n), rows(n)[0], **rows(n)[1]): 1 for n in (3, 7)}
    expected = BASE["embed.weight"].clone()
    expected[[3, 7]] = randn(1, 16)
    assert_same(checkpoint(tmp_path).load(lora=mix)["embed.weight"], expected)


def renamed(template):
    return {template.format(name): tensor.clone() for name, tensor in BASE.items()}


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        (renamed("set{}"), "None of the adapter's 2"),
        (renamed("vision.{}"), "None of the adapter's 2"),
        (renamed("model.{}") | renamed("transformer.{}"), "could be any of"),
        (BASE | {"up.weight": randn(32, 17)}, r"'up'.*\[32, 16\], not \[32, 17\]"),
        (BASE | {"up.weight": randn(16, 32)}, r"'up'.*\[32, 16\], not \[16, 32\]"),
        (BASE | {"up.weight": randn(32)}, r"'up'.*not \[32\]"),
        (BASE | {"up.weight": randn(32, 16).to(torch.float8_e4m3fn)}, r"up\.weight.*quantised"),
        (BASE | {"up.weight": torch.ones(256, 1, dtype=torch.uint8)}, r"up\.weight.*quantised"),
        ({n.replace("up.w", "up.qw"): t for n, t in BASE.items()}, "'up'.*quantised"),
    ],
)
def test_a_base_that_does_not_fit_is_refused_before_any_write(tmp_path, base, cause):
    views = {name: torch.zeros(tensor.shape).to(tensor.dtype) for name, tensor in base.items()}
    before, adapter = state(views), write_peft(tmp_path / "a", A)
    with pytest.raises(wl.AdapterError, match=cause):
        checkpoint(tmp_path, base).load_into(views, lora=adapter)
    with pytest.raises(wl.AdapterError, match=cause):
        wl.LoraSwapper(views).add("a", adapter)
    assert_same(views, before)


def test_a_square_weight_is_not_guessed_where_the_flag_is_shown_to_be_unreliable(tmp_path):
    tensors = factors(("up", "square"))
    base, adapter = checkpoint(tmp_path), write_peft(tmp_path / "a", tensors, fan_in_fan_out=True)
    with pytest.raises(wl.AdapterError, match=r"'square'.*either way round"):
        base.load(lora=adapter)
    base.load_into(model := Net(), lora=adapter)
    assert_same(state(model), fused(BASE, (tensors, 1)))


TIED = state(Net(tied=True))
ONCE = {name: tensor for name, tensor in TIED.items() if name != "lm_head.weight"}


def test_a_tensor_stored_once_is_delivered_twice_only_if_the_adapter_unties_it(tmp_path):
    def spelled(tensors):
        return {name.replace("embed", "embed_tokens"): t for name, t in tensors.items()}

    base = checkpoint(tmp_path, spelled(ONCE), tie_word_embeddings=True)
    assert "lm_head.weight" not in base.load(lora=write_peft(tmp_path / "a", A))
    for tensors in (HEAD, factors(("embed",))):
        adapter = write_peft(tmp_path / "a", spelled(tensors))
        assert_same(base.load(lora=adapter), spelled(fused(TIED, (tensors, 1))))
        assert list(base.load("lm_head", lora=adapter)) == ["lm_head.weight"]


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_load_into_unties_a_module_and_refuses_tied_views(tmp_path, place):
    base, adapter = checkpoint(tmp_path, ONCE), write_peft(tmp_path / "a", HEAD)
    model = Net(seed=1).to(place)
    model.lm_head.weight = model.embed.weight
    with pytest.raises(wl.AdapterError, match="are tied"):
        base.load_into(model.state_dict(), lora=adapter)
    with pytest.raises(wl.MismatchError, match="which the model lacks"):
        base.load_into(model, lora=adapter, rename={"up.bias": "other"})
    assert model.lm_head.weight is model.embed.weight
    assert "lm_head.weight" in base.load_into(model, lora=adapter).loaded
    assert_same(state(model), fused(TIED, (HEAD, 1)))


def test_load_into_takes_a_head_that_only_the_adapter_has(tmp_path):
    head = {"lm_head.weight": randn(24, 16, seed=5)}
    adapter = write_peft(tmp_path / "a", A | head, modules_to_save=["lm_head"])
    checkpoint(tmp_path, ONCE).load_into(model := Net(seed=1), lora=adapter)
    assert_same(state(model), fused(ONCE, (A, 1)) | head)


@pytest.mark.parametrize(("size", "is_large"), [(1e-3, True), (1.0, False)])
def test_the_report_measures_what_rounding_takes_from_the_delta(tmp_path, size, is_large):
    base = checkpoint(tmp_path, {name: tensor.bfloat16() for name, tensor in BASE.items()})
    mix = {write_peft(tmp_path / "a", factors(("up",))): size}
    before = BASE["up.weight"].bfloat16().double()
    exact = fused({"up.weight": before}, (factors(("up",)), size))["up.weight"]
    lost = (exact.bfloat16() - exact).norm() / (exact - before).norm()
    fit, _ = check_fit(base, options := parse_options(None, {"lora": mix}), None)
    assert fit.rounding_loss == pytest.approx(float(lost), rel=1e-2)
    assert (fit.is_large, fit.tensors, fit.worst[0].tensor) == (is_large, 1, "up.weight")
    assert check_fit(base, options, torch.float32)[0].rounding_loss < 1e-3


def test_the_description_gives_ranks_scales_and_features(tmp_path):
    tensors = factors(("up",), dora=True) | factors(("down",), rank=4, dora=True)
    folder = write_peft(tmp_path, tensors, use_dora=True, rank_pattern={"down": 4})
    found = describe(wl.open_adapter(folder))
    assert (found.ranks, found.scales, found.features) == ({2: 1, 4: 1}, [1, 2], ["DoRA"])
    assert found.parameters == sum(tensor.numel() for tensor in tensors.values())
