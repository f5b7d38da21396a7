import pytest

import weight_loader as wl
from tests.lora.handmade import write_peft
from tests.quantised.makers import NAME, adapter, make, weight
from tests.quantised.test_adapters import MATRICES, fixture
from tests.support import assert_same, randn

pytestmark = pytest.mark.filterwarnings("ignore:The adapter takes")


def swapped(views, lora, *arguments, **options):
    """The views with the adapter in them. Taking it out must restore every bit, in place."""
    before = {name: view.clone() for name, view in views.items()}
    swapper = wl.LoraSwapper(views, *arguments, **options)
    swapper.add("a", lora)
    swapper.activate({"a": 3.0})
    swapper.activate("a")
    fused = {name: view.clone() for name, view in views.items()}
    swapper.activate(None)
    assert_same(views, before)
    return fused


@pytest.mark.parametrize("kind", MATRICES)
def test_a_swap_gives_the_bits_of_a_load_and_goes_back(kind, tmp_path):
    base, lora, _ = fixture(kind, tmp_path, 0.1)
    assert_same(swapped(wl.load(base), lora, base), wl.load(base, lora=lora))


@pytest.mark.parametrize("keep", ["device", "host", "disk"])
@pytest.mark.parametrize("kind", ["edge blocks", "gptq g_idx"])
def test_the_pristine_codes_may_be_kept_anywhere(kind, keep, tmp_path, device):
    base, lora, _ = fixture(kind, tmp_path, 0.1)
    fused = swapped(wl.load(base, device=device), lora, base, keep)
    assert_same(fused, wl.load(base, lora=lora, device=device))


def halves(axis):
    def part(info):
        if len(info.shape) < 2 or info.shape[axis] < 2:
            return None
        return (*[slice(None)] * axis, slice(info.shape[axis] // 2, None))

    return part


@pytest.mark.parametrize("keep", ["host", "disk"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "kind", ["FP8", "FP8_DYNAMIC", "block", "edge blocks", "W4A16_ASYM", "NVFP4A16", "gptq", "awq"]
)
def test_a_rank_gets_its_part_of_the_same_bits(kind, axis, keep, tmp_path):
    base, lora, _ = fixture(kind, tmp_path, 0.1)
    fused = swapped(wl.load(base, slices=halves(axis)), lora, base, keep, halves(axis))
    assert_same(fused, wl.load(base, lora=lora, slices=halves(axis)))


@pytest.mark.parametrize(("kind", "axis"), [("block", 1), ("FP8_DYNAMIC", 0), ("W4A16_ASYM", 1)])
def test_a_rank_that_holds_whole_blocks_needs_no_file(kind, axis, tmp_path):
    base, lora, _ = fixture(kind, tmp_path, 0.1)
    views, expected = (wl.load(base, lora=one, slices=halves(axis)) for one in (None, lora))
    swapper = wl.LoraSwapper(views, base, "host", halves(axis))
    swapper.add("a", lora)
    (base / "model.safetensors").write_bytes(b"")
    swapper.activate("a")
    assert_same(views, expected)


def test_a_rank_that_needs_the_rest_of_its_rows_refuses_a_base_of_other_values(tmp_path):
    base, lora, _ = fixture("FP8_DYNAMIC", tmp_path)
    views = wl.load(base, slices=halves(1))
    views[NAME][-1, -1] = 448
    with pytest.raises(wl.AdapterError, match="the right base="):
        wl.LoraSwapper(views, base, slices=halves(1)).add("a", lora)
    with pytest.raises(wl.AdapterError, match="needs base="):
        wl.LoraSwapper(views, slices=halves(1)).add("a", lora)


@pytest.mark.parametrize("slices", [None, halves(0)])
def test_a_dora_is_swapped(slices, tmp_path):
    base = make("block").write(tmp_path / "base")
    tensors = {"lora_A.weight": randn(2, 256) / 50, "lora_B.weight": randn(256, 2) / 50}
    tensors["lora_magnitude_vector"] = make("block").decoded.float().norm(dim=1) * 1.3
    tensors = {f"layer.proj.{leaf}": value for leaf, value in tensors.items()}
    lora = write_peft(tmp_path / "lora", tensors, use_dora=True)
    fused = swapped(wl.load(base, slices=slices), lora, base, slices=slices)
    assert_same(fused, wl.load(base, lora=lora, slices=slices))


@pytest.mark.parametrize("target", ["fp8", "fp8-block"])
def test_what_a_load_has_quantised_is_swapped_with_or_without_its_source(target, tmp_path):
    source = {NAME: weight()}
    lora, _ = adapter(tmp_path, source[NAME])
    views = wl.load(source, quantize=target)
    expected = wl.load(views, lora=lora)
    assert_same(swapped(views, lora), expected)
    assert_same(swapped(views, lora, source), expected)


@pytest.mark.parametrize("slices", [None, halves(0), halves(1)])
def test_an_update_brings_new_codes_and_the_adapter_goes_into_them(slices, tmp_path):
    folders = tmp_path / "old", tmp_path / "new"
    for folder, by in zip(folders, (1, -3), strict=True):
        wl.save(wl.load({NAME: weight() * by}, quantize="fp8"), folder)
    lora, _ = adapter(tmp_path / "lora", weight())
    swapper = wl.LoraSwapper(views := wl.load(folders[0], slices=slices), folders[0], slices=slices)
    swapper.add("a", lora)
    swapper.activate("a")
    swapper.update(folders[1])
    assert_same(views, wl.load(folders[1], lora=lora, slices=slices))
    swapper.activate(None)
    assert_same(views, wl.load(folders[1], slices=slices))


def test_a_swap_that_overflows_leaves_the_model_as_it_was(tmp_path):
    base, lora, _ = fixture("block", tmp_path, 1e6)
    swapper = wl.LoraSwapper(views := wl.load(base), base)
    swapper.add("a", lora)
    with pytest.raises(wl.AdapterError, match="NaN or infinity"):
        swapper.activate({"a": 1e37})
    assert_same(views, wl.load(base))


@pytest.mark.parametrize("dequantize", [False, True])
def test_an_adapter_of_the_original_is_refused_on_rescaled_weights(dequantize, tmp_path):
    base, (lora, _) = make("awq").write(tmp_path / "base"), adapter(tmp_path / "a", weight(64))
    with pytest.raises(wl.AdapterError, match="AWQ has rescaled"):
        wl.LoraSwapper(wl.load(base, dequantize=dequantize), base).add("a", lora)


def test_an_unknown_encoding_is_refused_by_name(tmp_path):
    base, lora, _ = fixture("block", tmp_path)
    (base / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    with pytest.raises(wl.AdapterError, match="'hqq'"):
        wl.LoraSwapper(wl.load(base), base).add("a", lora)


def test_codes_with_no_config_ask_for_the_base(tmp_path):
    base, lora, _ = fixture("gptq g_idx", tmp_path, 0.1)
    with pytest.raises(wl.AdapterError, match="base="):
        wl.LoraSwapper(wl.load(base)).add("a", lora)
