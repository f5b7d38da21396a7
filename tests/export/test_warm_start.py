import json
import math

import numpy as np
import pytest
import torch

import weight_loader as wl
from tests.export.outputs import command, read_folder
from tests.support import assert_same, randn, random_bits, write_file
from weight_loader.remap.spec import read_names

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")

OLD, NEW = ["age", "city", "clicks"], ["clicks", "größe", "age", "hour"]
TENSORS = {
    "w": randn(3, 5),
    "variance": randn(3, seed=1),
    "counts": torch.tensor([7, 8, 9]),
    "other": random_bits((3, 5), torch.float32),
}


@pytest.fixture
def source(tmp_path):
    return write_file(tmp_path / "in.safetensors", TENSORS)


def moved(folder, tensors, old, new, axes, **arguments):
    source = write_file(folder / "in.safetensors", tensors)
    wl.warm_start(source, folder / "out", {"g": (old, new)}, axes, overwrite=True, **arguments)
    return read_folder(folder / "out")


def test_values_move_and_the_rest_is_copied_bit_for_bit(source, tmp_path):
    axes = {name: {0: "g"} for name in ("w", "variance", "counts")}
    fill = {"w": "mean", "variance": "ones", "counts": "zeros"}
    report = wl.warm_start(source, tmp_path / "out", {"g": (OLD, NEW)}, axes, fill)
    w, variance = TENSORS["w"], TENSORS["variance"]
    mean = w.double().mean(0).float()
    expected = {
        "w": torch.stack([w[2], mean, w[0], mean]),
        "variance": torch.tensor([variance[2], 1, variance[0], 1]),
        "counts": torch.tensor([9, 0, 7, 0]),
    }
    assert_same(read_folder(tmp_path / "out"), TENSORS | expected)
    assert (report.kept, report.dropped) == ({"g": ["clicks", "age"]}, {"g": ["city"]})
    assert (report.added, report.shapes["w"]) == ({"g": ["größe", "hour"]}, (4, 5))
    assert str(report) == "g: 2 kept, 2 added, 1 dropped"


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    new=st.lists(st.sampled_from("abcxy"), unique=True).map(lambda names: [*names, "d"]),
    axes=st.sets(st.sampled_from([0, 1, -1]), min_size=1),
    dtype=st.sampled_from([torch.bfloat16, torch.float8_e4m3fn, torch.uint16, torch.float64]),
)
def test_any_axes_follow_their_names(tmp_path_factory, new, axes, dtype):
    old = random_bits((4, 4, 4), dtype)
    follows = {"t": dict.fromkeys(axes, "g")}
    folder = tmp_path_factory.mktemp("axes")
    found = moved(folder, {"t": old}, list("abcd"), new, follows, fill={"t": "zeros"})["t"]
    names = [new if axis in axes else "abcd" for axis in (0, 1, -1)]
    assert found.shape == tuple(map(len, names))
    for at in np.ndindex(found.shape):
        origin = tuple("abcd".find(own[n]) for own, n in zip(names, at, strict=True))
        assert_same(found[at], torch.zeros((), dtype=dtype) if -1 in origin else old[origin])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_new_values_are_a_normal_cut_off_at_half_a_deviation(tmp_path, dtype):
    old = (randn(3, 50_000) * 3 + 10).to(dtype)
    drawn = moved(tmp_path, {"w": old}, OLD, NEW, {"w": {0: "g"}})["w"][[1, 3]].double()
    drawn /= old.double().std(correction=0)
    assert 0.49 < drawn.abs().max() <= 0.5
    assert abs(drawn.mean()) < 0.005
    # A uniform draw would put 0.5 here, and a clamped normal 0.2.
    inner = math.erf(0.25 / math.sqrt(2)) / math.erf(0.5 / math.sqrt(2))
    assert (drawn.abs() < 0.25).double().mean() == pytest.approx(inner, abs=0.006)


def test_the_seed_alone_decides_the_draw_and_ties_survive(tmp_path):
    tensors = {"w": randn(3, 5), "tied": randn(3, 5), "negative": -randn(3, 5)}
    axes, state = {name: {0: "g"} for name in tensors}, torch.get_rng_state()
    first, again, other = (moved(tmp_path, tensors, OLD, NEW, axes, seed=n) for n in (1, 1, -2))
    assert_same(again, first)
    assert_same(first["tied"], first["w"])
    assert not torch.equal(other["w"][1], first["w"][1])
    assert not torch.equal(first["negative"][1], first["w"][1])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([["a", "b"], ["x"], 2], [["b"], np.array(["y", "x"]), 3], [2, 0, 3, 4, 5, 0]),
        ([10, 20, 30, 40, 50], np.array([50, 7, 10]), [5, 0, 1]),
    ],
)
def test_groups_are_joined_from_lists_and_slots_or_go_by_ids(tmp_path, old, new, expected):
    tensors = {"w": torch.arange(1, 6)}
    found = moved(tmp_path, tensors, old, new, {"w": {0: "g"}}, fill={"w": "zeros"})
    assert found["w"].tolist() == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tensors": {"ww": {0: "g"}}}, wl.MismatchError, "'ww'.*nearest names are 'w'"),
        ({"tensors": {"w": {1: "g"}}}, wl.MismatchError, "length 5.*has 3. Axis 0"),
        ({"tensors": {"w": {2: "g"}}}, wl.MismatchError, "no axis 2"),
        ({"tensors": {"w": {0: "h"}}}, ValueError, "the groups are 'g'"),
        ({"tensors": {"w": "g"}}, TypeError, "axes to groups"),
        ({"tensors": {"w": {}}}, TypeError, "axes to groups"),
        ({"tensors": {}}, ValueError, "no tensor follows"),
        ({"tensors": {"counts": {0: "g"}}}, wl.MismatchError, "int64.*zeros"),
        ({"features": {"g": (OLD, ["a", "b", "a"])}}, wl.MismatchError, "new list.*repeats 'a'"),
        ({"features": {"g": ([["a", "b"], ["a"]], NEW)}}, wl.MismatchError, "old list.*repeats"),
        ({"features": {"g": (OLD, set(NEW))}}, TypeError, "in order"),
        ({"features": {"g": (OLD, ["age", 3])}}, TypeError, "slots"),
        ({"features": {"g": (OLD, [])}}, wl.MismatchError, "empty"),
        ({"fill": {"w": "twos"}}, ValueError, "zeros, ones, mean"),
        ({"fill": {"other": "ones"}}, ValueError, "which group"),
        ({"fill": {"absent": "ones"}}, wl.MismatchError, "lacks"),
    ],
)
def test_bad_input_is_an_error_before_anything_is_written(source, tmp_path, change, error, message):
    arguments = {"features": {"g": (OLD, NEW)}, "tensors": {"w": {0: "g"}}} | change
    with pytest.raises(error, match=message):
        wl.warm_start(source, tmp_path / "deep" / "out", **arguments)
    assert list(tmp_path.iterdir()) == [source]


def test_a_nan_does_not_spread_to_the_new_values(tmp_path):
    with pytest.raises(wl.MismatchError, match="NaN"):
        moved(tmp_path, {"w": torch.tensor([1, math.nan, 2])}, OLD, NEW, {"w": {0: "g"}})


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (["x"], "nothing in common"),
        (["age", "City"], "'city' and adds 'City'"),
        (["age", "city\u200b"], "'city' and adds 'city.u200b'"),
    ],
)
def test_lists_that_look_like_a_mistake_give_a_warning(tmp_path, new, message):
    with pytest.warns(UserWarning, match=message):
        moved(tmp_path, TENSORS, OLD, new, {"w": {0: "g"}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_spec_and_its_lists(source, tmp_path, capsys, encoding):
    (tmp_path / "old.txt").write_bytes("age \r\n\r\ncity\r\nclicks".encode(encoding))
    (tmp_path / "new.json").write_text('["clicks", "größe"]', encoding)
    lists = {"old": "old.txt", "new": [{"file": "new.json"}, ["age"], 1]}
    spec = {"features": {"g": lists}, "tensors": {"counts": {"0": "g"}}, "fill": {"counts": "ones"}}
    (tmp_path / "spec.json").write_text(json.dumps(spec), encoding)
    arguments = ["warm-start", source, tmp_path / "out", "--spec", tmp_path / "spec.json"]
    status, out, _ = command(capsys, *arguments, "--json")
    assert (status, json.loads(out)["added"]) == (0, {"g": ["größe", "<slot 0:0>"]})
    assert read_folder(tmp_path / "out")["counts"].tolist() == [9, 1, 7, 1]
    assert "1 dropped: 'city'" in command(capsys, *arguments, "--force")[1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"feature": {}}, "the keys are"),
        ({"features": {"g": {"old": OLD}}}, "must be"),
        ({"features": {"g": [OLD, 3]}}, "list of names"),
        ({"features": {"g": [OLD, "absent.txt"]}}, "absent.txt does not exist. Check the path"),
        ({"features": {"g": [OLD, ["a.txt", 3]]}}, '{"file": "a.txt"}'),
        ({"features": {"g": [OLD, "table.csv"]}}, "several columns"),
        ({"features": {"g": [OLD, "noted.txt"]}}, "comment"),
        ({"features": {"g": [OLD, "fenced.txt"]}}, "comment"),
        ({"features": {"g": [OLD, [{"file": "empty.txt"}, 3]]}}, "no names"),
        ({"tensors": {"w": {"rows": "g"}}}, "axes to groups"),
        ({"seed": "x"}, "seed must be an int"),
    ],
)
def test_a_bad_spec_is_one_message(source, tmp_path, capsys, spec, message):
    (tmp_path / "table.csv").write_text("age,0\ncity,1\n")
    (tmp_path / "fenced.txt").write_text("```\nage\n```\n")
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "noted.txt").write_text("# exported today\nage\n")
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    status, _, error = command(capsys, "warm-start", source, tmp_path / "out", "--spec", path)
    assert status == 1
    assert message in error


@pytest.mark.parametrize("text", ['"age"\r\n"a, b"\r\n', 'age,\n,\n"a, b",\n', 'age;\r"a, b";'])
def test_a_spreadsheets_quotes_and_empty_cells_are_not_part_of_a_name(tmp_path, text):
    (tmp_path / "names.CSV").write_bytes(text.encode())
    assert read_names(str(tmp_path / "names.CSV")) == ["age", "a, b"]


def test_a_line_that_looks_like_a_title_gives_a_warning(tmp_path):
    (tmp_path / "names.csv").write_text("Features\n\nage\n<b>&nbsp;\n")
    with pytest.warns(UserWarning, match="'Features', set apart like a title"):
        assert read_names(str(tmp_path / "names.csv")) == ["Features", "age", "<b>&nbsp;"]


def test_the_slots_of_a_keras_3_optimizer_are_pointed_out(tmp_path):
    tensors = {"w": randn(2, 3), "opt/_variables/2/.ATTRIBUTES/VARIABLE_VALUE": torch.ones(2, 3)}
    with pytest.warns(UserWarning, match="opt/_variables/2.*optimizer's state"):
        moved(tmp_path, tensors, ["a", "b"], ["b", "a"], {"w": {0: "g"}})


def test_a_tied_copy_that_is_left_behind_is_pointed_out(tmp_path):
    weight = randn(2, 3)
    tensors = {"embed": weight, "head": weight.clone(), "other": weight[[0, 0]]}
    with pytest.warns(UserWarning, match="^'head' has the same values as 'embed'"):
        moved(tmp_path, tensors, ["a", "b"], ["b", "a"], {"embed": {0: "g"}})
