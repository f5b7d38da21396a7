"""Files written by real Keras and TensorFlow, and what the tests of the formats share."""

import json
import os
import subprocess
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

import weight_loader as wl
from tests.support import ROOT, SHARED

PYTHON = ROOT / ".venv-tf/bin/python"


def written(tmp_path_factory):
    """The folder that write_with_tensorflow.py fills, once for the whole run."""
    return _write(tmp_path_factory.getbasetemp() / "tensorflow")


@cache
def _write(out):
    if not PYTHON.exists():
        pytest.skip("needs real Keras and TensorFlow; run `make .venv-tf/.made`")
    out.mkdir()
    script = Path(__file__).with_name("write_with_tensorflow.py")
    done = subprocess.run(
        [PYTHON, script, out, SHARED / "samples"],
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return out


def expected(folder, case):
    tensors = {}
    for name, (kind, shape, data) in json.loads((folder / f"{case}.json").read_text()).items():
        dtype, data = getattr(torch, kind), bytearray.fromhex(data)
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensors[name] = flat.reshape(shape)
    return tensors


def decoded(source):
    """The tensors that do not go through the native reader."""
    return [name for name, info in wl.open(source).items() if callable(info._layout)]


def verify(source):
    for file in wl.open(source)._catalog.files:
        file.verify()


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def rezip(source, target, method=zipfile.ZIP_STORED, edit=lambda members: members):
    """Zips it again as another tool would. `edit` may change the dict of members."""
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(target, "w", method, compresslevel=1) as archive:
        for name, content in edit(members).items():
            archive.writestr(name, content)
    return target


class CountedFile:
    """A folder of one file that has no descriptor, as a remote one has none."""

    name, remote = "counted", True

    def __init__(self, content):
        self.content, self.size, self.reads = content, len(content), []

    def file(self, name):
        return self

    def prepare(self):
        return self

    def read_into(self, offset, buffer):
        self.reads.append(buffer.nbytes)
        buffer.cast("B")[:] = self.content[offset : offset + buffer.nbytes]
