"""Pickles that torch.save would not write."""

import os
import pickle
import sys

import pytest
import torch

import weight_loader as wl
from tests.formats.oracle import rezip
from tests.support import assert_same, randn

WEIGHTS = {"w": randn(4)}


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def saved(tmp_path, value, legacy=False):
    torch.save(value, tmp_path / "m.pt", _use_new_zipfile_serialization=not legacy)
    return tmp_path / "m.pt"


def with_value(tmp_path, instructions):
    """WEIGHTS, and under another key whatever the instructions build."""

    def edit(members):
        extra = b"X\1\0\0\0x" + instructions + pickle.SETITEM + pickle.STOP
        return members | {"m/data.pkl": members["m/data.pkl"][:-1] + extra}

    return rezip(saved(tmp_path, WEIGHTS), tmp_path / "edited.pt", edit=edit)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_function_that_a_pickle_names_is_never_called(tmp_path, legacy):
    value = WEIGHTS | {"x": Call(os.mkdir, str(tmp_path / "called"))}
    assert_same(wl.load(saved(tmp_path, value, legacy)), WEIGHTS)
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("instructions", [b"ccolorsys\nrgb_to_hsv\n)R", b"(icolorsys\nx\n"])
def test_a_module_that_a_pickle_names_is_never_imported(tmp_path, monkeypatch, instructions):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert_same(wl.load(with_value(tmp_path, instructions)), WEIGHTS)
    assert "colorsys" not in sys.modules


def test_a_pickle_cannot_set_the_state_of_a_known_function(tmp_path):
    with pytest.raises(wl.CheckpointError, match="sets the state"):
        wl.open(with_value(tmp_path, b"ctorch._utils\n_rebuild_tensor_v2\n}b"))


@pytest.mark.parametrize(
    "instructions",
    [
        pytest.param(b"Nr\xff\xff\xff\xff", id="a far memo slot"),
        pytest.param(b"}N" + b"2\x86" * 200 + b"Ns", id="a key that doubles 200 times"),
        pytest.param(b"}N" + b"\x85" * 100_000 + b"Ns", id="a key 100,000 deep"),
        pytest.param(b"]2a", id="a list in itself"),
        pytest.param(b"h\0", id="the state dict in itself"),
    ],
)
def test_bombs_beside_the_tensors_do_no_harm(tmp_path, instructions):
    assert_same(wl.load(with_value(tmp_path, instructions)), WEIGHTS)


@pytest.mark.parametrize("opcode", [b"\x8e", b"\x8d", b"\x96", b"X", b"T", b"\x8b"])
def test_a_length_past_the_end_is_refused(tmp_path, opcode):
    with pytest.raises(wl.CheckpointError, match="pickle is not valid"):
        wl.open(with_value(tmp_path, opcode + b"\xff\xff\xff\x7f" * 2))


def test_nesting_and_repetition_past_the_limits_are_refused(tmp_path, monkeypatch):
    deep = wide = WEIGHTS
    for _ in range(120):
        deep = [deep]
    with pytest.raises(wl.CheckpointError, match="100 levels of nesting"):
        wl.open(saved(tmp_path, deep))
    for _ in range(60):
        wide = [wide, wide]
    monkeypatch.setattr("weight_loader.formats.state_dict.MOST_TENSORS", 1000)
    with pytest.raises(wl.CheckpointError, match="limit of 1,000 tensors"):
        wl.open(saved(tmp_path, wide))


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "view",
    [
        (1, (4,), (1,)),
        (0, (5,), (1,)),
        (0, (2, 2), (3, 1)),
        (-1, (2,), (1,)),
        (3, (2,), (-1,)),
        (0, (2,), (2**62,)),
        (0, (2, 2), (1,)),
        (0, (1,) * 65, (1,) * 65),
        (0, (0, 2**62, 2**62), (1, 1, 1)),
        (0.0, (2,), (1,)),
    ],
)
def test_a_view_that_leaves_its_storage_is_refused(tmp_path, view):
    odd = Call(torch._utils._rebuild_tensor_v2, randn(4).storage(), *view, False, {})
    verdict = "refused" if len(view[1]) > 64 else "corrupt"
    with pytest.raises(wl.CheckpointError, match=rf"m\.pt is {verdict}.*'odd'"):
        wl.open(saved(tmp_path, {"odd": odd, "next": randn(100)}))


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_an_unknown_function_of_a_storage_is_not_dropped(tmp_path):
    path = saved(tmp_path, WEIGHTS | {"odd": Call(sorted, randn(4).storage())})
    with pytest.raises(wl.CheckpointError, match=r"'odd'.*is built by.*sorted"):
        wl.load(path)


def test_a_storage_of_the_wrong_size_is_refused(tmp_path):
    path = saved(tmp_path, WEIGHTS)
    rezip(path, path, edit=lambda members: members | {"m/data/0": bytes(12)})
    with pytest.raises(wl.CheckpointError, match="storage of 'w'"):
        wl.open(path)
