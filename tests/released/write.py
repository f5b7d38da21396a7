"""Writes the tiny files that test_released.py opens. They are committed, and never written again.

With that release first on the path: `python tests/released/write.py FOLDER PYTHON_WITH_TENSORFLOW`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import weight_loader as wl
from weight_loader import modelspec


def ramp(*shape, dtype=torch.float32):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) - 3).to(dtype)


MODEL = {
    "fc.weight": ramp(4, 3, dtype=torch.bfloat16),
    "fc.bias": ramp(4),
    "codes": ramp(2, 2, dtype=torch.float8_e4m3fn),
    "größe": ramp(dtype=torch.int64),
    "empty": ramp(0, 2),
}
FACTORS = {
    "base_model.model.fc.lora_A.weight": ramp(1, 3),
    "base_model.model.fc.lora_B.weight": ramp(4, 1),
}
KERAS = {"layers/a/vars/0": ramp(3, 2), "layers/a/vars/1": ramp(2, dtype=torch.bfloat16)}
MEMBERS = {"config.json": b'{"class_name": "Sequential", "config": {}}', "assets/a": b"\xff\0"}
_IN_TENSORFLOW = """
import sys, tensorflow as tf
tf.train.Checkpoint(w=tf.Variable([[1.0, 2.0], [3.0, 4.0]])).save(sys.argv[1])
"""
VARIABLE = "w/.ATTRIBUTES/VARIABLE_VALUE"


def write(out, sources, python_with_tensorflow):
    spec = modelspec.build_metadata(architecture="net", implementation="torch", title="Tiny")
    wl.save(MODEL, out / "model.safetensors", spec)
    wl.save(MODEL, out / "shards", max_shard_size=40)

    wl.save(FACTORS, adapter := sources / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    (sources / "adapter_config.json").write_text(json.dumps(config))
    wl.convert(adapter, out / "adapter")

    wl.save(KERAS, sources / "keras/model.weights.h5")
    (sources / "keras/assets").mkdir()
    for name, content in MEMBERS.items():
        (sources / "keras" / name).write_bytes(content)
    for name in ("keras.weights.h5", "keras.keras", "keras.safetensors"):
        wl.convert(sources / "keras", out / name)

    subprocess.run([python_with_tensorflow, "-c", _IN_TENSORFLOW, sources / "tf/ckpt"], check=True)
    features = {"g": (["a", "b"], ["b", "a"])}
    wl.warm_start(sources / "tf", out / "tensorflow", features, {VARIABLE: {0: "g"}})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(sys.argv[1]), Path(scratch), sys.argv[2])
