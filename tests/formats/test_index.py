import gzip
import json

import pytest
import torch

import weight_loader as wl
from tests.support import assert_same, layers, write_file, write_shards

INDEX, FIRST, SECOND = (
    "model.safetensors.index.json",
    *(f"model-0000{n}-of-00002.safetensors" for n in "12"),
)


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "мой 模型 (v2)", layers())


def edit(folder, **changes):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= changes
    (folder / INDEX).write_text(json.dumps(index))


def test_a_folder_or_its_index_loads_as_str_or_path(folder, monkeypatch):
    for source in (folder, str(folder), folder / INDEX, f"{folder}/"):
        assert_same(wl.load(source), layers())
    monkeypatch.chdir(folder)
    checkpoint = wl.open(INDEX)
    monkeypatch.chdir("/")
    assert_same(checkpoint.load(), layers())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_index_saved_on_windows_loads(folder, encoding):
    text = json.dumps(json.loads((folder / INDEX).read_text()), indent=2)
    (folder / INDEX).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_same(wl.load(folder), layers())


@pytest.mark.filterwarnings("ignore:.*leaves out 'old'")
def test_the_index_settles_stale_tensors(folder):
    second = wl.load(folder / SECOND)
    write_file(folder / SECOND, second | {"embed.weight": torch.ones(1), "old": torch.ones(1)})
    assert_same(wl.load(folder), layers())


def test_shards_may_be_links_out_of_the_folder(folder, tmp_path):
    (folder / FIRST).symlink_to((folder / FIRST).rename(tmp_path / "blob"))
    assert_same(wl.load(folder), layers())


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "/etc/hostname", "a/../../x", "..\\x", "C:x", ""]
)
def test_an_index_cannot_point_outside_its_folder(folder, shard):
    edit(folder, extra=shard)
    with pytest.raises(wl.CheckpointError, match=r"index\.json points outside"):
        wl.open(folder)


def test_a_tensor_is_found_in_another_shard_than_the_index_says(folder):
    edit(folder, **{"embed.weight": SECOND})
    assert_same(wl.load(folder), layers())


def test_a_tensor_with_several_copies_and_none_listed_is_refused(folder):
    write_file(folder / SECOND, wl.load(folder / SECOND) | {"embed.weight": torch.ones(1)})
    write_file(folder / "third.safetensors", {"extra": torch.ones(1)})
    edit(folder, **dict.fromkeys(["embed.weight", "extra"], "third.safetensors"))
    with pytest.raises(wl.CheckpointError, match=r"'embed\.weight'.*several shards"):
        wl.load(folder)


def test_a_listed_tensor_that_no_shard_holds_fails_only_if_it_is_needed(folder):
    edit(folder, **{"mtp.weight": SECOND})
    with pytest.warns(UserWarning, match=r"index\.json lists 'mtp\.weight', which no shard holds"):
        checkpoint = wl.open(folder)
    assert_same(checkpoint.load(), layers())
    with pytest.raises(wl.MismatchError, match=r"mtp\.weight"):
        checkpoint.load(names="mtp.weight")
    with pytest.raises(wl.MismatchError, match=r"mtp\.weight"):
        checkpoint.load_into(layers(seed=1) | {"mtp.weight": torch.ones(1)})


def test_an_index_of_another_model_is_refused(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"other": FIRST}}))
    with pytest.raises(wl.CheckpointError, match="different saves"):
        wl.open(folder)


def test_a_tensor_that_the_index_leaves_out_goes_to_a_model_that_needs_it(folder):
    write_file(folder / SECOND, wl.load(folder / SECOND) | {"a": torch.ones(2), "b": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"index\.json leaves out 'a', 'b'"):
        checkpoint = wl.open(folder)
    checkpoint.load_into(model := layers(seed=1) | {"a": torch.zeros(2)})
    assert_same(model, layers() | {"a": torch.ones(2)})
    with pytest.raises(wl.MismatchError, match=f"index.*leaves out.*{SECOND}"):
        checkpoint.load(names="b")


@pytest.mark.parametrize("keep_index", [True, False])
def test_a_missing_shard_is_named(folder, keep_index):
    (folder / SECOND).unlink()
    if not keep_index:
        (folder / INDEX).unlink()
    with pytest.raises(wl.CheckpointError, match=f"{SECOND} is missing"):
        wl.open(folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"weight_map": {"a": "x", "a": "y"}}', "duplicate entry for 'a'"),
        ('{"weight_map": {"a": ["x"]}}', "'a' is not a file name"),
        ('{"weight_map": {}}', "weight_map"),
        ('{"weight_map": {"a": "x",}}', "not valid JSON.*line 1"),
        ("[1]", "JSON object"),
        ("", "is empty"),
        (r'{"weight_map": {"a": "sub\model"}}', "write / for each"),
        pytest.param("[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_index_is_refused_with_its_cause(folder, text, cause):
    (folder / INDEX).write_text(text)
    with pytest.raises(wl.CheckpointError, match=rf"index\.json.*{cause}"):
        wl.open(folder)


def test_published_indexes_open(samples, tmp_path):
    paths = sorted((samples / "index").glob("*/model.safetensors.index.json*"))
    assert len(paths) == 3
    for path in paths:
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (folder := tmp_path / path.parent.name).mkdir()
        (folder / INDEX).write_bytes(text)
        shard_of = json.loads(text)["weight_map"]
        for shard in set(shard_of.values()):
            write_file(folder / shard, {n: torch.ones(1) for n in shard_of if shard_of[n] == shard})
        opened = wl.open(folder)
        assert {name: info.file.rpartition("/")[2] for name, info in opened.items()} == shard_of


def test_a_whole_file_beside_the_shards_is_pointed_out(folder, recwarn):
    with pytest.warns(UserWarning, match="its shards are read in place of the new file"):
        wl.save(layers(seed=1), folder / "model.safetensors")
    for opening in (wl.open, wl.CkptDatabase):
        with pytest.warns(UserWarning, match="one may be stale"):
            opening(folder)
    assert_same(wl.load(folder / INDEX), layers())
    assert not recwarn


def test_an_index_whose_shards_are_all_gone_gives_way_to_the_whole_file(folder):
    write_file(folder / "model.safetensors", layers(seed=1))
    (folder / FIRST).unlink()
    with pytest.warns(UserWarning), pytest.raises(wl.CheckpointError, match=f"{FIRST} is missing"):
        wl.open(folder)
    (folder / SECOND).unlink()
    assert_same(wl.load(folder), layers(seed=1))


@pytest.mark.parametrize("spelling", [FIRST.upper(), f".\\{FIRST}"])
def test_a_name_that_only_windows_would_find_is_explained(folder, spelling):
    edit(folder, **{"embed.weight": spelling})
    with pytest.raises(wl.CheckpointError, match=f"{FIRST} is there. Here, case matters"):
        wl.open(folder)


@pytest.mark.filterwarnings("ignore:.*leaves out")
def test_an_adapter_is_fused_into_a_tensor_that_the_index_leaves_out(folder, tmp_path):
    write_file(folder / SECOND, wl.load(folder / SECOND) | {"fc.weight": torch.ones(2, 2)})
    factors = {"fc.lora_A.weight": torch.ones(1, 2), "fc.lora_B.weight": torch.ones(2, 1)}
    model = layers(seed=1) | {"fc.weight": torch.zeros(2, 2)}
    wl.open(folder).load_into(model, lora=write_file(tmp_path / "a.safetensors", factors))
    assert_same(model, layers() | {"fc.weight": torch.full((2, 2), 2.0)})


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_an_index_in_any_order_and_spelling_gives_the_same(tmp_path, ensure_ascii):
    tensors = {f"層.{n}": torch.full((2,), n) for n in range(40)}
    folder = write_shards(tmp_path, tensors)
    shard_of = json.loads((folder / INDEX).read_text())["weight_map"]
    index = {"weight_map": dict(reversed(shard_of.items())), "metadata": {"notes": ['"', 1e3]}}
    (folder / INDEX).write_text(json.dumps(index, ensure_ascii=ensure_ascii), encoding="utf-8")
    assert_same(wl.load(folder), tensors)


def test_an_index_with_the_right_counts_but_another_name_is_noticed(folder):
    name = next(iter(layers()))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(f'"{name}"', '"other"'))
    with pytest.warns(UserWarning, match="lists 'other'"), pytest.warns(match="leaves out"):
        assert name not in wl.open(folder)
