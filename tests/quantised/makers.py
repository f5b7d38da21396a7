"""One weight in each layout: its tensors and config, and its values by the layout's own library.

GPTQ, AWQ, ModelOpt and ComfyUI are packed here, element by element, from their specifications.
"""

import json
import os
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from tests.lora.handmade import write_peft
from tests.support import randn, write_file

FP8, NAME = torch.float8_e4m3fn, "layer.proj.weight"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Made:
    config: dict | None
    tensors: dict  # by their last component
    decoded: torch.Tensor
    original: torch.Tensor | None = None
    beside: dict = field(default_factory=dict)
    name: str = NAME

    def write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {f"layer.proj.{k}": v.contiguous() for k, v in self.tensors.items()}
        tensors |= {"layer.norm.weight": randn(8, dtype=self.decoded.dtype), **self.beside}
        write_file(folder / "model.safetensors", tensors)
        if self.config is not None:
            dtype = str(self.decoded.dtype).removeprefix("torch.")
            config = {"dtype": dtype, "quantization_config": self.config}
            (folder / "config.json").write_text(json.dumps(config))
        return folder


def weight(rows=256, columns=256, dtype=torch.bfloat16):
    return (randn(rows, columns) * 0.02).to(dtype)


def adapter(folder, like, share=0.01, seed=1, **more):
    """A delta of this share of the weight's norm."""
    up, down = randn(len(like), 8, seed=seed), randn(8, like.shape[1], seed=seed + 50)
    up *= share * like.float().norm() / (up @ down).norm()
    tensors = {"layer.proj.lora_A.weight": down, "layer.proj.lora_B.weight": up}
    return write_peft(folder, tensors, r=8, lora_alpha=8, **more), up @ down


def compressed(preset, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, values = preset_name_to_scheme(preset, ["Linear"]), weight()
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    rows, columns = {"tensor": (256, 256), "channel": (1, 256)}.get(
        args.strategy, args.block_structure or (1, args.group_size)
    )
    blocks = values.view(256 // rows, rows, 256 // columns, columns)
    state = {"weight": values}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(values.min(), values.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    outer = state.get("weight_global_scale")
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(low, high, args, outer)
    form = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state, scheme)
    group = json.loads(scheme.model_dump_json())
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"g": group}}
    return Made(config, stored, compressor.decompress(stored, scheme)["weight"], values)


def block_fp8(scale_fmt="float"):
    module = pytest.importorskip("transformers.integrations.finegrained_fp8")
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": scale_fmt}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config))
    codes, scales = module.Fp8Quantize(quantizer)._quantize_one("w.weight", weight()).values()
    decoded = module.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.bfloat16)
    return Made(config, {"weight": codes, "weight_scale_inv": scales}, decoded, weight())


def spread(scales, block, shape):
    wide = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def in_blocks(values):
    """Block FP8, a block at a time."""
    rows = values.float().split(128)
    scales = torch.tensor([[b.abs().max() / 448 for b in row.split(128, 1)] for row in rows])
    scales[scales == 0] = 1
    return (values.float() / spread(scales, (128, 128), values.shape)).to(FP8), scales


def edge_blocks():
    codes, scales = in_blocks(values := weight(200, 300))
    decoded = (codes.float() * spread(scales, (128, 128), codes.shape)).bfloat16()
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Made(config, {"weight": codes, "scale": scales}, decoded, values)


def pack(codes, bits, order=None):
    """Along the last axis, into int32."""
    order = order or range(32 // bits)
    words = sum(codes[:, k :: len(order)].long() << bits * at for at, k in enumerate(order))
    return words.to(torch.int32)


def integers(bits, groups, symmetric=False):
    """Codes [out, in], and zeros and scales [out, group]."""
    values, most = weight(64, 256, torch.float16), (1 << bits) - 1
    members = [values[:, groups == group].float() for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([f(m, 1) for m in members], 1) for f in (torch.amin, torch.amax))
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / most).half()
    zeros = torch.full_like(low, most // 2 + 1) if symmetric else (-low / scales).round()
    codes = (values.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    decoded = scales[:, groups] * (codes - zeros[:, groups]).to(torch.int16)
    return values, codes, zeros, scales, decoded


def gptq(bits=4, shuffled=False, form="gptq", symmetric=False):
    groups = (randn(256).argsort() if shuffled else torch.arange(256)) // 64
    values, codes, zeros, scales, decoded = integers(bits, groups, symmetric)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - int(form == "gptq"), bits)}
    tensors |= {"scales": scales.T, "g_idx": groups.int()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "checkpoint_format": form}
    return Made(config | {"desc_act": shuffled}, tensors, decoded, values)


def awq():
    values, codes, zeros, scales, decoded = integers(4, torch.arange(256) // 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": pack(codes.T, 4, order), "qzeros": pack(zeros.T, 4, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}
    return Made(config, tensors | {"scales": scales.T}, decoded, values)


def random_bytes(*shape, low=0, high=256):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(low, high, shape, dtype=torch.uint8, generator=generator)


def modelopt_nvfp4():
    codes, scales = random_bytes(64, 128), (randn(64, 16).abs() * 90).clamp(1, 448).to(FP8)
    steps = E2M1[torch.stack((codes & 15, codes >> 4), -1).long()].flatten(1)
    second = torch.tensor(3e-5)
    decoded = (steps * spread(scales.float() * second, (1, 16), steps.shape)).bfloat16()
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": second}
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    return Made(config, tensors | {"input_scale": torch.ones(())}, decoded)


def modelopt_blocks():
    made = block_fp8()
    scales = made.tensors["weight_scale_inv"].view(2, 1, 2, 1)
    tensors = {"weight": made.tensors["weight"], "weight_scale": scales}
    return Made({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, tensors, made.decoded)


def comfy(is_old):
    scale = weight().float().abs().max() / 448
    codes = (weight() / scale).to(FP8)
    decoded = (codes.float() * scale).bfloat16()
    if is_old:
        marker = {"scaled_fp8": torch.zeros(2, dtype=FP8)}
        return Made(None, {"weight": codes, "scale_weight": scale}, decoded, beside=marker)
    stated = torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    return Made(None, {"weight": codes, "weight_scale": scale, "comfy_quant": stated}, decoded)


def gpt_oss():
    module = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = random_bytes(3, 48, 2, 16), random_bytes(3, 48, 2, low=118, high=124)
    decoded = module.convert_moe_packed_tensors(blocks, scales)
    tensors = {"down_blocks": blocks, "down_scales": scales}
    return Made({"quant_method": "mxfp4"}, tensors, decoded, name="layer.proj.down")


def nf4(columns=256, storage=torch.uint8, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "HF_HUB_OFFLINE", "1")
        functional = pytest.importorskip("bitsandbytes.functional")
    values, options = weight(128, columns), {"quant_type": "nf4", **options}
    codes, state = functional.quantize_4bit(values, blocksize=64, quant_storage=storage, **options)
    tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
    decoded = functional.dequantize_4bit(codes, state)
    return Made({"quant_method": "bitsandbytes"}, {"weight": codes, **tensors}, decoded, values)


PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM"]
PRESETS += ["NVFP4A16", "MXFP4A16", "MXFP8A16"]
MAKERS = {
    **{preset: partial(compressed, preset) for preset in PRESETS},
    "int3": partial(compressed, "W4A16_ASYM", num_bits=3),
    "int4 by channel": partial(compressed, "W4A16", strategy="channel", group_size=None),
    "block": block_fp8,
    "ue8m0": partial(block_fp8, "ue8m0"),
    "edge blocks": edge_blocks,
    "gptq": partial(gptq, symmetric=True),
    "gptq g_idx": partial(gptq, shuffled=True),
    "gptq v2 int8": partial(gptq, 8, form="gptq_v2"),
    "awq": awq,
    "modelopt nvfp4": modelopt_nvfp4,
    "modelopt blocks": modelopt_blocks,
    "comfy old": partial(comfy, True),
    "comfy": partial(comfy, False),
    "gpt-oss": gpt_oss,
    "nf4": nf4,
    "nf4 nested": partial(nf4, compress_statistics=True),
    "nf4 across rows": partial(nf4, 96, torch.bfloat16),
}


@cache
def make(kind):
    return MAKERS[kind]()
