"""The pickle reader, behind a zip that is sound; then whole files, zip and legacy."""

import argparse
import zipfile

import torch

from tests.formats.oracle import rezip
from tests.fuzz.engine import Target, load_all
from tests.support import assert_same, randn


def _tensors():
    base = randn(4, 6)
    return {"w": base, "view": base.t()[1:], "i": torch.arange(3), "c": base.cfloat().conj()}


def _pickles(folder):
    tensors, layer = _tensors(), torch.nn.Module()
    layer.weight = torch.nn.Parameter(tensors["w"])
    nested = {"model": layer, "args": argparse.Namespace(a=[{1}, b"x", 0.5, tensors["i"]])}
    seeds = []
    # The last one's storages serve them all.
    for value, protocol in ((nested, 2), (nested, 4), (tensors, 1), (tensors, 4), (tensors, 2)):
        torch.save(value, folder / "m.pt", pickle_protocol=protocol)
        seeds.append(zipfile.ZipFile(folder / "m.pt").read("m/data.pkl"))
    return seeds


def _run_pickle(data, folder):
    path = rezip(folder / "m.pt", folder / "input.pt", edit=lambda m: m | {"m/data.pkl": data})
    loaded = load_all(path)
    try:
        reference = torch.load(path, "cpu", weights_only=True)
    except Exception:  # it refuses much that is harmless
        return
    for name, tensor in reference.items() if isinstance(reference, dict) else ():
        if isinstance(name, str) and isinstance(tensor, torch.Tensor):
            assert_same(loaded[name], tensor, any_nan=True)


def _files(folder):
    path = folder / "m.pt"
    torch.save(_tensors(), path)
    seeds = [path.read_bytes(), rezip(path, path, zipfile.ZIP_DEFLATED).read_bytes()]
    torch.save(_tensors(), path, _use_new_zipfile_serialization=False)
    return [*seeds, path.read_bytes()]


def _run_file(data, folder):
    (folder / "input.pt").write_bytes(data)
    load_all(folder / "input.pt")


TARGETS = [Target("pickle", _pickles, _run_pickle), Target("pytorch", _files, _run_file)]
