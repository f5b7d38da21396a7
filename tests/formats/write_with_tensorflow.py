"""Runs beside real Keras and TensorFlow: writes every variant, and what they read back from it.

Usage: python write_with_tensorflow.py OUT SAMPLES. For each case, OUT/<case>.json maps names to
[dtype, shape, hex bytes].
"""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras.src.saving import saving_lib

OUT, SAMPLES = map(Path, sys.argv[1:3])


def expect(case, arrays):
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    described = {n: [a.dtype.name, a.shape, a.tobytes().hex()] for n, a in arrays.items()}
    (OUT / f"{case}.json").write_text(json.dumps(described))


class Labelled(keras.layers.Layer):
    """A layer with assets."""

    def call(self, inputs):
        return inputs

    def save_assets(self, folder):
        Path(folder, "labels.txt").write_text("café\nthé\n", encoding="utf-8")
        Path(folder, "table.bin").write_bytes(bytes(range(256)))


def build(dtype="float32", labelled=False):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(40, name="first", dtype=dtype),
            keras.layers.BatchNormalization(name="norm", dtype=dtype),
            keras.layers.Dense(3, name="last", dtype=dtype),
            *([Labelled()] if labelled else []),
        ]
    )
    for weight in model.weights:
        weight.assign(np.random.uniform(0.5, 1.5, weight.shape))
    return model


def by_path(model):
    groups = ("dense", "batch_normalization", "dense_1")
    return {
        f"layers/{group}/vars/{number}": weight.numpy()
        for group, layer in zip(groups, model.layers, strict=False)
        for number, weight in enumerate(layer.weights)
    }


def read_back(case, path, dtype="float32"):
    model = build(dtype)
    for weight in model.weights:
        weight.assign(np.zeros(weight.shape))
    model.load_weights(path)
    expect(case, by_path(model))


def write_npz():
    # Keras refuses to unpickle what it wrote here, so the model itself is the reference.
    for dtype in ("float32", "bfloat16"):
        model = build(dtype)
        saving_lib.save_model(model, OUT / f"npz_{dtype}.keras", weights_format="npz")
        expect(f"npz_{dtype}.keras", by_path(model))


def write_keras():
    for dtype in ("float32", "float16", "bfloat16"):
        for name in (f"{dtype}.keras", f"{dtype}.weights.h5"):
            model = build(dtype)
            (model.save if name.endswith(".keras") else model.save_weights)(OUT / name)
            read_back(name, OUT / name, dtype)

    model = build()
    (OUT / "sharded").mkdir()
    model.save_weights(OUT / "sharded/model.weights.json", max_shard_size=1000 / 2**30)
    read_back("sharded", OUT / "sharded/model.weights.json")
    model.save(OUT / "unzipped", zipped=False)
    expect("unzipped", by_path(keras.saving.load_model(OUT / "unzipped")))
    model.save(OUT / "legacy.h5")
    layers = keras.saving.load_model(OUT / "legacy.h5").layers
    legacy = {
        f"model_weights/{layer.name}/{saved.path}": weight.numpy()
        for layer, original in zip(layers, model.layers, strict=True)
        for weight, saved in zip(layer.weights, original.weights, strict=True)
    }
    expect("legacy.h5", legacy)
    build(labelled=True).save(OUT / "assets.keras")
    model.compile(optimizer="adam", loss="mse")
    model.optimizer.build(model.trainable_variables)
    model.save(OUT / "compiled.keras")

    for sample in SAMPLES.glob("keras/*"):
        archive = zipfile.ZipFile(sample) if sample.suffix == ".keras" else None
        store = saving_lib.H5IOStore("model.weights.h5" if archive else sample, archive)
        paths = []
        store.h5_file.visit(paths.append)
        arrays = {}
        for path in (path for path in paths if path.split("/")[-1] == "vars"):
            group = store.get(path.removesuffix("vars").rstrip("/"))
            arrays |= {f"{path}/{key}": group[key] for key in group.keys()}  # noqa: SIM118
        expect(sample.name, arrays)


def expect_checkpoint(case, prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    dtypes = reader.get_variable_to_dtype_map()
    expect(case, {name: reader.get_tensor(name) for name in dtypes if dtypes[name] != tf.string})


def write_tensorflow():
    random = np.random.default_rng(0)
    kinds = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8"
    variables = {
        kind: tf.Variable((random.random((3, 5)) * 100).astype(tf.as_dtype(kind).as_numpy_dtype))
        for kind in [*kinds.split(), "bool", "complex64", "complex128"]
    }
    variables |= {
        "scalar": tf.Variable(2.5),
        "empty": tf.Variable(tf.zeros((0, 3))),
        "words": tf.Variable(["a", "b" * 300]),
    }
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(**variables), OUT / "object", 5)
    manager.save()
    variables["scalar"].assign(3.5)
    manager.save()
    expect_checkpoint("object", OUT / "object")

    module = tf.Module()
    module.kernel = tf.Variable(random.random((90, 70), np.float32))
    tf.saved_model.save(module, str(OUT / "saved_model"))
    expect_checkpoint("saved_model", OUT / "saved_model/variables/variables")

    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=6000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(module=module).save(OUT / "shards/ckpt", options=options)
    expect_checkpoint("shards", OUT / "shards")

    v1 = tf.compat.v1
    (OUT / "partitioned").mkdir()
    with tf.Graph().as_default(), v1.Session() as session:
        for name, shape, parts, dtype in (
            ("rows", (20000, 2), [3, 1], tf.float32),
            ("columns", (4, 200), [1, 3], tf.bfloat16),
        ):
            v1.get_variable(name, shape, dtype, partitioner=lambda parts=parts, **_: parts)
        session.run(v1.global_variables_initializer())
        v1.train.Saver(sharded=True).save(session, str(OUT / "partitioned/model.ckpt"))
    expect_checkpoint("partitioned", OUT / "partitioned")

    whole = random.random((4, 6), np.float32)
    tf.raw_ops.SaveV2(
        prefix=str(OUT / "grid/ckpt"),
        tensor_names=["w"] * 3,
        shape_and_slices=["4 6 0,1:-", "4 6 1,3:0,2", "4 6 1,3:2,4"],
        tensors=[whole[:1], whole[1:, :2], whole[1:, 2:]],
    )
    expect_checkpoint("grid", OUT / "grid/ckpt")

    names = [f"layer_{number}/{'long_name_' * 12}" for number in range(3000)]
    tf.raw_ops.SaveV2(
        prefix=str(OUT / "many/ckpt"),
        tensor_names=names,
        shape_and_slices=[""] * len(names),
        tensors=[np.float32(number) for number in range(len(names))],
    )
    expect_checkpoint("many", OUT / "many/ckpt")

    for index in SAMPLES.glob("tensorflow/*/*.index"):
        expect_checkpoint(index.parent.name, index.with_suffix(""))


if "npz" in sys.argv[3:]:
    write_npz()
else:
    older = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "keras-npz"))}
    with subprocess.Popen([sys.executable, *sys.argv, "npz"], env=older) as child:
        write_keras()
        write_tensorflow()
    sys.exit(child.returncode)
