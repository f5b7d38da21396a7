"""What a checkpoint says of its quantisation. It must load as stored, whatever that is."""

import json
import random
from dataclasses import replace

import torch

import weight_loader as wl
from tests.fuzz.engine import Target
from tests.quantised.makers import adapter, make
from tests.support import assert_same

_KINDS = ["edge blocks", "gptq g_idx", "awq", "modelopt nvfp4", "comfy", "nf4 nested"]
_KINDS += ["FP8_BLOCK", "W4A16_ASYM", "int4 by channel", "NVFP4A16"]
_DESCRIPTIONS = ("comfy_quant", "weight.quant_state.bitsandbytes__nf4")
_UNCHANGED = bytes(range(200))
_VALUES = [None, True, False, -1, 0, 1, 2, 3, 4, 8, 16, 32, 64, 100, 128, 256, 300, 2**31 - 1]
_VALUES += [10**400, 0.5, float("nan"), "", "x", [], {}, [[]], [1, 1], [2**30, 2**30], {"a": 1}]
_VALUES += ["int", "float", "tensor", "channel", "group", "block", "tensor_group", "ue8m0", "fp8"]
_VALUES += ["gptq", "gptq_v2", "awq", "modelopt", "mxfp4", "compressed-tensors", "FP8", "MXFP8"]


def _stated(kind):
    """Its quantization_config, or else the JSON that one of its tensors holds."""
    made = make(kind)
    leaf = next((leaf for leaf in _DESCRIPTIONS if leaf in made.tensors), None)
    return leaf, bytes(made.tensors[leaf].tolist()) if leaf else json.dumps(made.config).encode()


def _write_adapters(folder):
    for kind in _KINDS:
        adapter(folder / kind, make(kind).decoded, 0, base_model_name_or_path=str(folder / "base"))


def _check(kind, text, folder):
    made, leaf = make(kind), _stated(kind)[0]
    if leaf:
        described = torch.tensor(list(text), dtype=torch.uint8)
        made = replace(made, tensors=made.tensors | {leaf: described})
    (folder / "base/config.json").unlink(missing_ok=True)
    base = made.write(folder / "base")
    if not leaf:
        (base / "config.json").write_bytes(b'{"quantization_config": %s}' % text)
    try:
        stored = wl.load(base, threads=1)
    except wl.WeightLoaderError as error:
        raise AssertionError("it no longer loads as stored") from error
    decoded = wl.load(base, dequantize=True, threads=1)
    assert decoded[made.name].shape == made.decoded.shape or leaf
    assert decoded[made.name].dtype in (torch.bfloat16, torch.float16)
    assert_same(wl.load(base, lora=folder / kind, threads=1), stored)  # its delta is zero


def _text_seeds(folder):
    _write_adapters(folder)
    return [bytes([number]) + _stated(kind)[1] for number, kind in enumerate(_KINDS)]


def _run_text(data, folder):
    _check(_KINDS[sum(data[:1]) % len(_KINDS)], data[1:], folder)


def _field_seeds(folder):
    _write_adapters(folder)
    return [bytes([number]) + _UNCHANGED for number in range(len(_KINDS))]


def _fields(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _fields(value[key])


def _run_fields(data, folder):
    """The JSON stays valid: the bytes choose which fields get which values."""
    kind = _KINDS[sum(data[:1]) % len(_KINDS)]
    stated = json.loads(_stated(kind)[1])
    fields = list(_fields(stated))
    rng = random.Random(data)
    for _ in range(0 if data[1:] == _UNCHANGED else rng.choice((1, 1, 2, 4))):
        holder, key = rng.choice(fields)
        holder[key] = rng.choice(_VALUES)
    _check(kind, json.dumps(stated).encode(), folder)


_NEEDS = ("compressed_tensors", "bitsandbytes")
TARGETS = [
    Target("quantisation-text", _text_seeds, _run_text, _NEEDS, 40),
    Target("quantisation-fields", _field_seeds, _run_fields, _NEEDS, 40),
]
