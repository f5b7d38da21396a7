"""Keras's weights: the pickled arrays of the npz variant, and HDF5, which h5py parses."""

import io
import zipfile

import numpy as np

from tests.fuzz.engine import Target, load_all

_ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)


def _arrays(_):
    seeds = []
    for value in (_ARRAY, {"0": _ARRAY.T, "1": np.int64(3), "2": np.array(["a"])}):
        np.save(content := io.BytesIO(), value)
        seeds.append(content.getvalue())
    return seeds


def _run_array(data, folder):
    with zipfile.ZipFile(weights := io.BytesIO(), "w") as archive:
        archive.writestr("layers/dense.npy", data)
    with zipfile.ZipFile(folder / "input.keras", "w") as archive:
        archive.writestr("model.weights.npz", weights.getvalue())
    load_all(folder / "input.keras")


def _hdf5(folder):
    import h5py

    with h5py.File(folder / "m.h5", "w") as file:
        file.attrs["model_config"] = "{}"
        file["vars/0"] = _ARRAY
        file.create_dataset("vars/1", data=_ARRAY.view("V2")).attrs["dtype"] = "bfloat16"
        file.create_dataset("vars/2", data=_ARRAY, compression="gzip", shuffle=True)
    return [(folder / "m.h5").read_bytes()]


def _run_hdf5(data, folder):
    (folder / "input.h5").write_bytes(data)
    load_all(folder / "input.h5")


TARGETS = [Target("npz", _arrays, _run_array), Target("hdf5", _hdf5, _run_hdf5, ("h5py",))]
