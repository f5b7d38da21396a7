"""Where an adapter's strength comes from, and the names that diffusers has for its modules."""

import json
import warnings

import pytest
import torch
from torch import nn

import weight_loader as wl
from tests.lora.handmade import Net, assert_near, factors, fused, state, write_peft
from tests.lora.models import adapt, assert_close, logits, tiny
from tests.support import assert_same, randn, write_file

BASE, A = state(Net()), factors()


def swapped(model, adapter):
    swapper = wl.LoraSwapper(model)
    swapper.add("a", adapter)
    swapper.activate("a")
    return state(model)


@pytest.mark.parametrize(
    ("metadata", "scale"),
    [
        ({"alpha": "8"}, 4),
        ({"lora_alpha": "1"}, 0.5),
        ({"alpha": "high", "ss_network_alpha": "8"}, 1),
    ],
)
def test_alpha_in_the_header_sets_the_strength(tmp_path, metadata, scale):
    file = write_file(tmp_path / "a.safetensors", A, metadata)
    assert_same(wl.load(BASE, lora=file), fused(BASE, (A, 1), scale=scale))


@pytest.mark.parametrize("name", ["step-100", "pytorch_lora_weights"])
@pytest.mark.parametrize("prefix", ["", "transformer.", "lora_unet_"])
@pytest.mark.parametrize(("metadata", "scale"), [(None, 2), ({"alpha": "8"}, 4)])
def test_a_folder_and_its_one_file_fuse_alike(tmp_path, name, prefix, metadata, scale):
    (write_peft(tmp_path, A) / "adapter_model.safetensors").unlink()
    tensors = {prefix + key: value for key, value in A.items()}
    for source in (write_file(tmp_path / f"{name}.safetensors", tensors, metadata), tmp_path):
        assert_same(wl.load(BASE, lora=source), fused(BASE, (A, 1), scale=scale))


def test_a_text_encoders_patterns_do_not_see_its_prefix(tmp_path):
    config = {"r": 2, "lora_alpha": 2, "alpha_pattern": {"^up": 8, "^down": 8}}
    header = json.dumps({f"text_encoder.{key}": value for key, value in config.items()})
    tensors = {f"text_encoder.{key}": value for key, value in A.items()}
    file = write_file(tmp_path / "a.safetensors", tensors, {"lora_adapter_metadata": header})
    swapped(nn.ModuleDict({"text_encoder": (model := Net())}), file)
    assert_same(state(model), fused(BASE, (A, 1), scale=4))


@pytest.mark.parametrize("note", ["trained_by", "use_gradient_checkpointing", "training_config"])
def test_a_trainers_note_in_the_config_is_ignored_with_a_warning(tmp_path, note):
    with pytest.warns(UserWarning, match=f"'{note}'") as caught:
        adapter = wl.open_adapter(write_peft(tmp_path, A, **{note: "x"}, unsloth_fixed=True))
    assert len(caught) == 1
    assert_same(wl.load(BASE, lora=adapter), fused(BASE, (A, 1)))


@pytest.mark.parametrize("field", ["velora_config", "monteclora_config"])
def test_variants_that_differ_only_in_training_match_peft(tmp_path, field):
    peft, model = pytest.importorskip("peft"), tiny("llama")
    kind = peft.VeloraConfig if field == "velora_config" else peft.MontecloraConfig
    expected = logits(adapt(model, tmp_path, target_modules=["q_proj"], **{field: kind()}))
    swapped(model, tmp_path)
    assert_close(model, expected)


def test_plain_differences_are_added_at_the_adapters_strength(tmp_path):
    added = {"up.bias": randn(32), "square.weight": randn(16, 16), "embed.weight": randn(24, 16)}
    tensors = {n.replace("weight", "diff").replace("bias", "diff_b"): v for n, v in added.items()}
    file = write_file(tmp_path / "a.safetensors", A | tensors | {"up.alpha": torch.tensor(2.0)})
    expected = fused(BASE, (A, 0.5), scale=1) | {n: BASE[n] + v / 2 for n, v in added.items()}
    assert_same(wl.load(BASE, lora={file: 0.5}), expected)


@pytest.mark.parametrize(
    ("key", "module"),
    [
        ("unet.attn1.processor.to_q_lora", "unet.attn1.to_q"),
        ("attn1.processor.to_out_lora", "unet.attn1.to_out.0"),
        ("text_encoder.text_model.self_attn.to_out_lora", "text_encoder.self_attn.out_proj"),
    ],
)
def test_diffusers_first_format(tmp_path, key, module):
    down, up = A["up.lora_A.weight"], A["up.lora_B.weight"]
    tensors = {f"{key}.down.weight": down, f"{key}.up.weight": up}
    file = write_file(tmp_path / "a.safetensors", tensors)
    loaded = wl.load({f"{module}.weight": torch.zeros(32, 16)}, lora=file)
    assert_same(loaded, {f"{module}.weight": up @ down})


def hunyuan(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 10, "rope_axes_dim": (2, 4, 4)}
    sizes |= {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(text_embed_dim=8, **sizes)
    shapes = {"img_attn_qkv": (60, 20), "img_mlp.fc1": (80, 20), "txt_mod.linear": (120, 20)}
    shapes = {f"double_blocks.0.{name}": shape for name, shape in shapes.items()}
    return model, "HunyuanVideo", shapes | {"single_blocks.0.linear2": (20, 100)}


def wan(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 16}
    model = diffusers.WanTransformer3DModel(num_layers=1, **sizes)
    names = [f"blocks.0.{side}_attn.{part}" for side in ("self", "cross") for part in "qkvo"]
    shapes = {"blocks.0.ffn.0": (16, 24), "blocks.0.ffn.2": (24, 16)}
    return model, "Wan", dict.fromkeys(names, (24, 24)) | shapes


def flux(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    shapes = {"img_attn.qkv": (48, 16), "img_attn.proj": (16, 16), "txt_mlp.0": (64, 16)}
    return model, "Flux", {f"double_blocks.0.{name}": shape for name, shape in shapes.items()}


def sdxl(diffusers):
    model = diffusers.UNet2DConditionModel(
        *(8, 4, 4, False, True, 0, ("DownBlock2D", "CrossAttnDownBlock2D")),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        norm_num_groups=4,
        cross_attention_dim=16,
    )
    blocks = ("input_blocks.4", "middle_block", "output_blocks.0")
    names = [f"{block}.1.transformer_blocks.0.attn1.to_q" for block in blocks]
    return model, "StableDiffusionXL", dict.fromkeys(names, (16, 16))


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("make", [hunyuan, wan, flux, sdxl])
def test_a_kohya_file_in_the_original_naming_fits_diffusers_model(tmp_path, make):
    diffusers = pytest.importorskip("diffusers")
    model, family, shapes = make(diffusers)
    model.save_pretrained(tmp_path / "base")
    kohya, comfyui = {}, {}
    for seed, (module, (rows, columns)) in enumerate(shapes.items()):
        down, up = randn(4, columns, seed=seed), randn(rows, 4, seed=seed)
        key = f"lora_unet_{module.replace('.', '_')}"
        kohya |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
        kohya[f"{key}.alpha"] = torch.tensor(2.0)
        comfyui |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up / 2}
    file = write_file(tmp_path / "a.safetensors", kohya)
    ours = swapped(type(model).from_pretrained(tmp_path / "base"), file)

    # diffusers reads HunyuanVideo's adapters only in ComfyUI's spelling.
    read = getattr(diffusers.loaders, f"{family}LoraLoaderMixin").lora_state_dict
    if make is sdxl:
        tensors, alphas = read(kohya, unet_config=model.config)
        model.load_lora_adapter(tensors, prefix="unet", network_alphas=alphas)
    else:
        model.load_lora_adapter(read(comfyui if make is hunyuan else kohya))
    model.fuse_lora()
    model.unload_lora()
    assert_near(ours, state(model))
    assert_near(wl.load(tmp_path / "base", lora=file), state(model))


def spelt(spelling, module, down, up):
    """One change of 0.5 * up @ down, as each family of trainers saves it."""
    if spelling == "kohya":
        key, ends = f"lora_unet_{module.replace('.', '_')}", ("lora_down", "lora_up")
    else:
        key = f"diffusion_model.{module}" if spelling != "bare" else module
        ends = ("lora_down", "lora_up") if spelling == "alphas" else ("lora_A", "lora_B")
    if spelling in ("kohya", "alphas"):
        alpha = {f"{key}.alpha": torch.tensor(2.0)}
    else:
        alpha, up = {}, up if spelling == "folder" else up / 2
    return {f"{key}.{ends[0]}.weight": down.clone(), f"{key}.{ends[1]}.weight": up.clone()} | alpha


@pytest.mark.parametrize("spelling", ["kohya", "alphas", "comfyui", "bare", "folder"])
@pytest.mark.parametrize(
    ("make", "module", "parts"),
    [
        (hunyuan, "double_blocks.0.img_attn_qkv", "transformer_blocks.0.attn"),
        (flux, "double_blocks.0.img_attn.qkv", "transformer_blocks.0.attn"),
        (wan, "blocks.0.cross_attn.q", "blocks.0.attn2"),
    ],
)
def test_any_spelling_of_a_few_original_modules_fits(tmp_path, make, module, parts, spelling):
    model, _, shapes = make(pytest.importorskip("diffusers"))
    (rows, columns), before, expected = shapes[module], state(model), state(model)
    down, up = randn(4, columns), randn(rows, 4)
    for part, change in zip("qkv", (0.5 * up @ down).split(columns), strict=False):
        expected[f"{parts}.to_{part}.weight"] += change
    name = "adapter_model" if spelling == "folder" else "style"
    file = write_file(tmp_path / f"{name}.safetensors", spelt(spelling, module, down, up))
    if spelling == "folder":
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "target_modules": [module]}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    wl.open(before).load_into(model, lora=file)
    assert_near(model, expected)


def test_a_text_encoder_is_fused_beside_a_converted_model(tmp_path):
    model, _, _ = flux(pytest.importorskip("diffusers"))
    both = nn.ModuleDict({"transformer": model, "text_encoder_3": Net()})
    expected, (down, up) = state(both), (randn(4, 16), randn(16, 4))
    tensors = spelt("kohya", "double_blocks.0.img_attn.proj", down, up)
    tensors |= {k.replace("unet", "te3"): v for k, v in spelt("kohya", "square", down, up).items()}
    for name in ("transformer.transformer_blocks.0.attn.to_out.0", "text_encoder_3.square"):
        expected[f"{name}.weight"] += 0.5 * up @ down
    assert_near(swapped(both, write_file(tmp_path / "a.safetensors", tensors)), expected)


def test_a_distillations_differences_reach_diffusers_model_or_are_named(tmp_path):
    model, _, _ = wan(pytest.importorskip("diffusers"))
    expected, (down, up) = state(model), (randn(4, 24), randn(24, 4))
    added = {"proj_out.weight": randn(64, 24), "proj_out.bias": randn(64)}
    added |= {"blocks.0.attn1.to_q.bias": randn(24), "blocks.0.attn1.to_k.bias": randn(24, seed=1)}
    keys = ["head.head.diff", "head.head.diff_b", *(f"blocks.0.self_attn.{p}.diff_b" for p in "qk")]
    tensors = {f"diffusion_model.{k}": v for k, v in zip(keys, added.values(), strict=True)}
    tensors |= spelt("alphas", "blocks.0.self_attn.q", down, up)
    for name, values in (added | {"blocks.0.attn1.to_q.weight": 0.5 * up @ down}).items():
        expected[name] += values
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_near(swapped(model, write_file(tmp_path / "a.safetensors", tensors)), expected)
    tensors["diffusion_model.blocks.0.norm3.diff"] = randn(24)
    with pytest.warns(UserWarning, match="leaves out some of the diff"):
        swapped(model, write_file(tmp_path / "b.safetensors", tensors))


def test_a_module_that_diffusers_passes_over_is_refused(tmp_path):
    model, _, _ = flux(pytest.importorskip("diffusers"))
    tensors = spelt("kohya", "double_blocks.0.img_attn.proj", randn(4, 16), randn(16, 4))
    tensors |= spelt("kohya", "double_blocks.0.unheard_of", randn(4, 16), randn(16, 4))
    with pytest.raises(wl.AdapterError, match=r"only a part|unheard_of"):
        swapped(model, write_file(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize("name", ["adapter_model", "step-100"])
def test_weights_beside_an_adapter_are_named(tmp_path, name):
    (write_peft(tmp_path, A) / "adapter_model.safetensors").rename(tmp_path / f"{name}.safetensors")
    torch.save({"projector.weight": randn(2, 2)}, tmp_path / "mm_projector.bin")
    with pytest.warns(UserWarning, match=r"weights 'mm_projector\.bin', which are not fused"):
        assert_same(wl.load(BASE, lora=tmp_path), fused(BASE, (A, 1)))


def test_a_base_weight_that_zero_3_left_empty_is_not_blamed_on_the_adapter(tmp_path):
    with pytest.raises(wl.AdapterError, match=r"'up\.weight' in .* ZeRO-3"):
        wl.load(BASE | {"up.weight": torch.empty(0)}, lora=write_peft(tmp_path, A))


def test_a_hunyuan_video_adapter_needs_no_attention(tmp_path):
    model, _, _ = hunyuan(pytest.importorskip("diffusers"))
    expected, (down, up) = state(model), (randn(4, 100), randn(20, 4))
    expected["single_transformer_blocks.0.proj_out.weight"] += 0.5 * up @ down
    tensors = spelt("kohya", "single_blocks.0.linear2", down, up)
    assert_near(swapped(model, write_file(tmp_path / "a.safetensors", tensors)), expected)
