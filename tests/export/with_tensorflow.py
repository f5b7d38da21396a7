"""Runs with real Keras and TensorFlow: `write` makes sources, and `check` tries our outputs."""

import json
import sys
import traceback
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
# The features a, b, c, d become d, new, a, c, newer, b.
MOVED = np.stack([X[:, 3], 0 * X[:, 0], X[:, 0], X[:, 2], 0 * X[:, 0], X[:, 1]], 1)
WORDS = tf.constant([["cat"], ["größe"], ["unknown"], ["dog"], ["cat"], ["dog"]])


def dense_model(width):
    layers = [keras.layers.Dense(3, "tanh"), keras.layers.Dense(2, dtype="bfloat16")]
    return keras.Sequential([keras.Input((width,)), *layers])


def text_model():
    numbers, words = keras.Input((4,)), keras.Input((1,), dtype="string")
    lookup = keras.layers.StringLookup(output_mode="one_hot")
    lookup.adapt(["cat", "dog", "größe"])
    joined = keras.layers.Concatenate()([numbers, keras.ops.cast(lookup(words), "float32")])
    hidden = keras.layers.BatchNormalization()(keras.layers.Dense(5)(joined))
    model = keras.Model([numbers, words], keras.layers.Dense(1)(hidden))
    model.compile("adam", "mse")
    model.train_on_batch([tf.constant(X), WORDS], X[:, :1])
    return model


def as_floats(values):
    return np.asarray(values, "float32")


class Net(tf.Module):
    def __init__(self, width, note):
        self.kernel = tf.Variable(tf.random.normal((width, 3)))
        self.biases = [tf.Variable(tf.random.normal((3,))) for _ in range(150)]
        self.note = tf.Variable([note, note * 100])

    def __call__(self, x):
        return tf.tanh(x @ self.kernel + tf.add_n(self.biases) / 150).numpy()


def run_graph(width, x, prefix, restore):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        kernel, second = (
            v1.get_variable(name, shape, partitioner=v1.fixed_size_partitioner(2))
            for name, shape in (("kernel", (width, 4)), ("second", (4, 2)))
        )
        if not restore:
            v1.get_variable("kernel/Adam", (width, 4))
        saver = v1.train.Saver()
        if restore:
            saver.restore(session, prefix)
        else:
            session.run(v1.global_variables_initializer())
            saver.save(session, prefix)
        return session.run(tf.tanh(x @ tf.convert_to_tensor(kernel)) @ tf.convert_to_tensor(second))


def write(root):
    (model := text_model()).save(root / "text.keras")
    (dense := dense_model(4)).save(root / "dense.keras")
    net = Net(4, "kept")
    policy = tf.train.experimental.MaxShardSizePolicy(600)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(net=net).save(str(root / "objects/ckpt"), options)
    outputs = {"text": model([tf.constant(X), WORDS]), "dense": dense(X), "objects": net(X)}
    outputs["names"] = run_graph(4, X, str(root / "names/model"), restore=False)
    np.savez(root / "outputs.npz", **{name: as_floats(each) for name, each in outputs.items()})


def check(root):
    old = np.load(root / "outputs.npz")

    def round_trips():
        for name in ("by-file", "by-folder"):
            model = keras.saving.load_model(root / f"{name}.keras")
            np.testing.assert_array_equal(model([tf.constant(X), WORDS]), old["text"])
            assert model.optimizer.iterations.numpy() == 1

    def weights():
        (model := dense_model(4)).load_weights(root / "dense.weights.h5")
        np.testing.assert_array_equal(as_floats(model(X)), old["dense"])
        (model := dense_model(6)).load_weights(root / "warm.weights.h5")
        np.testing.assert_allclose(as_floats(model(MOVED)), old["dense"], rtol=2**-7)

    def objects():
        checkpoint = tf.train.Checkpoint(net=(net := Net(6, "")))
        checkpoint.restore(tf.train.latest_checkpoint(root / "warm-objects")).assert_consumed()
        np.testing.assert_allclose(net(MOVED), old["objects"], atol=1e-6)
        assert net.note.numpy().tolist() == [b"kept", b"kept" * 100]

    def names():
        prefix = tf.train.latest_checkpoint(root / "warm-names")
        np.testing.assert_allclose(run_graph(6, MOVED, prefix, True), old["names"], atol=1e-6)

    results = {}
    for case in (round_trips, weights, objects, names):
        try:
            case()
            results[case.__name__] = "passed"
        except Exception:
            results[case.__name__] = traceback.format_exc()
    (root / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
