from dataclasses import replace

import pytest
import torch

import weight_loader as wl
from tests.lora.handmade import write_peft
from tests.quantised.makers import MAKERS, NAME, adapter, make
from tests.support import assert_same, randn

pytestmark = pytest.mark.filterwarnings("ignore:The adapter takes", "ignore:.*changes nothing")

EXACT = {"dequantize": True, "dtype": torch.float32}
MATRICES = [kind for kind in MAKERS if kind != "gpt-oss"]


def fixture(kind, folder, share=0.01):
    made = make(kind)
    base = made.write(folder / "base")
    return base, *adapter(folder / "lora", made.decoded, share, base_model_name_or_path=str(base))


def change_by(lora, base):
    fused = wl.load(base, lora=lora)
    return wl.load(base, overlays=[fused], **EXACT)[NAME] - wl.load(base, **EXACT)[NAME]


def share_kept(change, delta):
    return (change * delta).sum() / delta.square().sum()


@pytest.mark.parametrize("kind", MATRICES)
def test_a_small_delta_survives_and_adds_little_noise(kind, tmp_path):
    base, lora, delta = fixture(kind, tmp_path)
    stored, fused = wl.load(base), wl.load(base, lora=lora)
    assert {n: (t.dtype, t.shape) for n, t in fused.items()} == {
        n: (t.dtype, t.shape) for n, t in stored.items()
    }
    old = wl.load(base, **EXACT)[NAME]
    change = wl.load(base, overlays=[fused], **EXACT)[NAME] - old
    assert 0.85 < share_kept(change, delta) < 1.15
    if (original := make(kind).original) is not None:
        assert (change - delta).norm() <= 1.6 * (old - original.float()).norm()


@pytest.mark.parametrize("kind", MATRICES)
def test_a_delta_of_zero_changes_no_bit(kind, tmp_path):
    base, lora, _ = fixture(kind, tmp_path, 0)
    assert_same(wl.load(base, lora=lora), wl.load(base))


@pytest.mark.parametrize(
    "kind",
    ["FP8", "FP8_DYNAMIC", "edge blocks", "W4A16_ASYM", "NVFP4A16", "gptq g_idx", "awq", "nf4"],
)
def test_the_bits_depend_on_neither_threads_staging_slices_nor_device(kind, tmp_path, device):
    base, lora, _ = fixture(kind, tmp_path)
    whole = wl.load(base, lora=lora)
    assert_same(wl.load(base, lora=lora, threads=1, staging_bytes=1 << 20), whole)

    def part(info):
        return tuple(slice(n // 3, n - n // 5) for n in info.shape)

    cut = {name: tensor[part(tensor)] for name, tensor in whole.items()}
    loaded = wl.load(base, lora=lora, slices=part, device=device)
    if device.type == "cpu":
        assert_same(loaded, cut)
    for name, tensor in loaded.items():  # a GPU's sums may differ in their last bit
        if tensor.dim() and tensor.dtype is not torch.float32:
            ours, theirs = (t.cpu().contiguous().view(torch.uint8) for t in (tensor, cut[name]))
            assert (ours != theirs).float().mean() < 1e-3


@pytest.mark.parametrize("kind", ["block", "W4A16", "MXFP4A16", "ue8m0"])
def test_a_scale_is_raised_where_its_block_would_clip_and_never_lowered(kind, tmp_path, recwarn):
    base, lora, delta = fixture(kind, tmp_path, 2.0)
    stored, fused = wl.load(base), wl.load(base, lora=lora)
    [name] = [name for name in stored if "scale" in name]
    assert (fused[name].float() >= stored[name].float()).all()
    assert share_kept(change_by(lora, base), delta) == pytest.approx(1, abs=0.01)
    assert not recwarn


@pytest.mark.parametrize(
    "kind", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"]
)
def test_the_noise_shrinks_with_the_delta_however_coarse_the_scales_are(kind, tmp_path):
    """A value that moves by d, between codes a step apart, has a variance of about d * step."""
    squares = []
    for share in (0.001, 0.004):
        base, lora, delta = fixture(kind, tmp_path / str(share), share)
        squares.append((change_by(lora, base) - delta).square().sum())
    assert 3 < squares[1] / squares[0] < 5.3


@pytest.mark.parametrize("growth", [0.002, 0.02, 0.3])
@pytest.mark.parametrize("kind", ["W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"])
def test_values_that_are_pushed_past_the_last_code_keep_their_change(kind, growth, tmp_path):
    made, copies = make(kind), 64  # of the rows, since only one value in a block is measured
    tensors = {n: t.repeat(copies, 1) if t.dim() == 2 else t for n, t in made.tensors.items()}
    if "weight_shape" in tensors:
        tensors["weight_shape"] = torch.tensor([256 * copies, 256])
    base = replace(made, tensors=tensors).write(tmp_path / "base")
    blocks = made.decoded.float().view(*made.tensors["weight_scale"].shape, -1)
    is_largest = blocks.abs() == blocks.abs().amax(2, keepdim=True)
    down, up = (blocks * is_largest * growth).flatten(1), torch.eye(256).repeat(copies, 1)
    tensors = {"layer.proj.lora_A.weight": down, "layer.proj.lora_B.weight": up}
    lora = write_peft(tmp_path / "lora", tensors, r=256, lora_alpha=256)
    assert share_kept(change_by(lora, base), up @ down) == pytest.approx(1, abs=0.1)


def test_a_scale_that_cannot_rise_reports_even_a_slight_clipping(tmp_path):
    made = make("NVFP4A16")  # its largest block has the largest scale that e4m3 holds
    down, up = made.decoded.float() * 1e-4, torch.eye(256)
    tensors = {"layer.proj.lora_A.weight": down, "layer.proj.lora_B.weight": up}
    lora = write_peft(tmp_path / "lora", tensors, r=256, lora_alpha=256)
    with pytest.warns(UserWarning, match="clipped"):
        wl.load(made.write(tmp_path / "base"), lora=lora)


@pytest.mark.parametrize(("kind", "shared"), [("FP8", "_scale"), ("NVFP4A16", "_global_scale")])
def test_a_shared_scale_stays_and_the_clipping_is_reported(kind, shared, tmp_path):
    base, lora, _ = fixture(kind, tmp_path, 2.0)
    with pytest.warns(UserWarning, match="clipped"):
        fused = wl.load(base, lora=lora)
    assert_same(fused[NAME + shared], wl.load(base)[NAME + shared])


def test_a_dora_is_fused(tmp_path):
    made = make("W8A8")
    base = made.write(tmp_path / "base")
    tensors = {"lora_A.weight": randn(2, 256) / 50, "lora_B.weight": randn(256, 2) / 50}
    tensors["lora_magnitude_vector"] = made.decoded.float().norm(dim=1) * 1.3
    tensors = {f"layer.proj.{leaf}": value for leaf, value in tensors.items()}
    lora = write_peft(tmp_path / "lora", tensors, use_dora=True)
    expected = wl.load(wl.load(base, **EXACT), lora=lora)[NAME]
    torch.testing.assert_close(wl.load(base, lora=lora, **EXACT)[NAME], expected)
    fused = wl.load(base, overlays=[wl.load(base, lora=lora)], **EXACT)[NAME]
    assert (fused - expected).norm() < 0.02 * expected.norm()


def test_an_adapter_goes_into_a_stack_of_experts_that_is_stored_transposed(tmp_path):
    made = make("gpt-oss")
    base = made.write(tmp_path / "base")
    tensors = {"layer.proj.lora_A.weight": randn(6, 64), "layer.proj.lora_B.weight": randn(48, 6)}
    tensors = {name: value / 12 for name, value in tensors.items()}
    lora = write_peft(tmp_path / "lora", tensors, target_parameters=["proj.down"])
    old = wl.load(base, **EXACT)
    expected = wl.load(old, lora=lora)[made.name]
    assert_same(wl.load(base, lora=lora, **EXACT)[made.name], expected)
    fused = wl.load(base, overlays=[wl.load(base, lora=lora)], **EXACT)[made.name]
    change, delta = fused - old[made.name], expected - old[made.name]
    assert 0.85 < share_kept(change, delta) < 1.15


@pytest.mark.parametrize("options", [{}, {"dequantize": True}, {"quantize": "fp8"}])
@pytest.mark.parametrize("kind", ["awq", "W8A8"])
def test_an_adapter_of_the_original_is_refused_on_rescaled_weights(kind, options, tmp_path):
    base = make(kind).write(tmp_path / "base")
    (base / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
    lora, _ = adapter(tmp_path / "lora", make(kind).decoded, base_model_name_or_path="org/base")
    with pytest.raises(wl.AdapterError, match=r"(AWQ|SmoothQuant) has rescaled"):
        wl.load(base, lora=lora, **options)


def test_convert_and_load_into_give_what_load_gives(tmp_path, device):
    base, lora, _ = fixture("W4A16_ASYM", tmp_path)
    fused = wl.load(base, lora=lora, device=device)
    views = {name: torch.zeros_like(tensor) for name, tensor in fused.items()}
    wl.open(base).load_into(views, lora=lora)
    assert_same(views, fused)
    wl.convert(base, tmp_path / "out", lora=lora)
    assert_same(wl.load(tmp_path / "out"), wl.load(base, lora=lora))
    assert (tmp_path / "out/config.json").read_text() == (base / "config.json").read_text()


def test_negative_scales_keep_their_sign(tmp_path):
    made = make("gptq")
    made = replace(made, tensors=made.tensors | {"scales": -made.tensors["scales"]})
    base, (lora, delta) = made.write(tmp_path / "base"), adapter(tmp_path / "a", made.decoded, 0.5)
    fused = wl.load(base, lora=lora)
    assert (fused["layer.proj.scales"] < 0).all()
    assert share_kept(change_by(lora, base), delta) == pytest.approx(1, abs=0.02)
