"""torch.distributed.checkpoint: its .metadata beside sound data, and its data beside that."""

import warnings
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

from tests.fuzz.engine import Target, load_all
from tests.support import randn


def _seeds(name, folder):
    tensors = {"a": randn(4, 6), "b": randn(4, 6, seed=1), "t": randn(3, 2).T, "i": torch.arange(3)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.save({"model": tensors, "step": 3}, checkpoint_id=folder)
    return [(folder / name).read_bytes()]


def _run(name, data, folder):
    (folder / name).write_bytes(data)
    load_all(folder)


TARGETS = [
    Target(target, partial(_seeds, name), partial(_run, name))
    for target, name in (("dcp_metadata", ".metadata"), ("dcp_data", "__0_0.distcp"))
]
