"""`save` into a folder touches only the weights, and leaves a whole model after every step."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import weight_loader as wl
from tests.export.outputs import read_folder, snapshot
from tests.lora.handmade import factors, write_peft
from tests.support import assert_same

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# A whole file beside an index is what some kills leave, and the reader says so.
pytestmark = pytest.mark.filterwarnings("ignore:.*holds both")


def weights(value):
    return {name: torch.full((4,), float(value)) for name in "abcdef"}


def save(value, folder, shards, overwrite=True):
    wl.save(weights(value), folder, max_shard_size=96 // shards, overwrite=overwrite)


def usual_names(shards):
    numbered = {f"model-{n:05}-of-{shards:05}.safetensors" for n in range(1, shards + 1)}
    return {WHOLE} if shards == 1 else {INDEX, *numbered}


def write_indexed(folder, index, files, write):
    shard_of = dict(zip("abcdef", itertools.cycle(files)))
    for file in files:
        write({n: t for n, t in weights(1).items() if shard_of[n] == file}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


OLD_MODELS = {
    "one file": lambda folder: save(1, folder, 1),
    "two shards": lambda folder: save(1, folder, 2),
    "three shards": lambda folder: save(1, folder, 3),
    "own shard names": lambda folder: write_indexed(
        folder, INDEX, ["x.safetensors", "y.safetensors"], save_file
    ),
    "own index name": lambda folder: write_indexed(
        folder, "net.safetensors.index.json", ["x.safetensors", "y.safetensors"], save_file
    ),
    "pytorch": lambda folder: torch.save(weights(1), folder / "pytorch_model.bin"),
    "pytorch shards": lambda folder: write_indexed(
        folder, "pytorch_model.bin.index.json", ["x.bin", "y.bin"], torch.save
    ),
    "none": lambda folder: None,
}


def value_of(folder):
    """The one value that the folder's model has throughout, or None if it has no model."""
    try:
        tensors = wl.load(folder)
    except wl.CheckpointError as error:
        if "has no model weights" in str(error):
            return None
        raise
    assert_same(tensors, weights(value := int(tensors["a"][0])))
    return value


@contextmanager
def before_each_step(action):
    """Calls `action` before each system call that changes a folder, or ends a file's writing."""
    busy = []

    def hooked(call):
        def step(*arguments, **keywords):
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()
            return call(*arguments, **keywords)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, hooked(getattr(os, name)))
        patch.setattr(fcntl, "flock", hooked(fcntl.flock))
        patch.setattr(os, "fsync", hooked(lambda _: None))
        yield


def killed_at_each_step(folder, write):
    """A copy of each state that a kill during `write` can leave."""
    copies, seen = [], []

    def copy():
        if (state := (sorted(folder.rglob("*")), snapshot(folder))) not in seen:
            seen.append(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(seen)}")))

    with before_each_step(copy):
        write()
    copy()
    return copies


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def no_sync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("old", OLD_MODELS)
def test_a_kill_at_any_step_leaves_one_model_and_the_next_save_cleans_up(
    folder, old, shards, no_sync
):
    OLD_MODELS[old](folder)
    (folder / "optimizer.pt").write_text("mine")
    states = killed_at_each_step(folder, lambda: save(2, folder, shards))
    values = list(map(value_of, states))
    assert [value for value, _ in itertools.groupby(values)] == [None if old == "none" else 1, 2]
    assert set(os.listdir(folder)) == {"optimizer.pt", *usual_names(shards)}
    for state, later in zip(states, itertools.cycle([1, 2, 3])):
        # Even a reader that takes every file, and no index, never gets parts of both.
        numbered = [load_file(path) for path in state.glob("*-of-*.safetensors")]
        assert len({float(t[0]) for shard in numbered for t in shard.values()}) <= 1
        save(3, state, later)
        assert set(os.listdir(state)) == {"optimizer.pt", *usual_names(later)}
        assert_same(read_folder(state), weights(3))


def test_a_second_kill_loses_neither_the_model_nor_the_list_of_old_files(folder, no_sync):
    OLD_MODELS["own shard names"](folder)
    states = killed_at_each_step(folder, lambda: save(2, folder, 2))
    committed = next(state for state in states if value_of(state) == 2)
    for state in killed_at_each_step(committed, lambda: save(3, committed, 2)):
        assert value_of(state) in (2, 3)
        with pytest.raises(wl.CheckpointError, match="already exists"):
            save(4, state, 1, overwrite=False)
        assert value_of(state) in (2, 3)
        save(4, state, 1)
        assert os.listdir(state) == [WHOLE]


def test_convert_reads_and_replaces_what_a_kill_left(folder, tmp_path, no_sync):
    save(1, folder, 2)
    for state in killed_at_each_step(folder, lambda: save(2, folder, 2)):
        wl.convert(state, tmp_path / "copy", overwrite=True)
        assert value_of(tmp_path / "copy") == value_of(state)
        wl.convert(folder, state, overwrite=True)
        assert os.listdir(state) == [WHOLE]


@pytest.mark.parametrize(("old", "new"), [("3kB", "3kB"), ("3kB", "1GB"), ("1GB", "3kB")])
def test_transformers_reads_a_whole_model_after_any_kill(folder, old, new):
    transformers = pytest.importorskip("transformers")
    kind = transformers.LlamaForCausalLM
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = kind(transformers.LlamaConfig(vocab_size=40, num_hidden_layers=1, **sizes))
    model.config.save_pretrained(folder)
    ones, twos = ({n: torch.full_like(t, v) for n, t in model.state_dict().items()} for v in (1, 2))
    wl.save(ones, folder, max_shard_size=old)
    values = []
    for state in killed_at_each_step(folder, lambda: wl.save(twos, folder, None, new, True)):
        found = kind.from_pretrained(state).state_dict()
        values.append(int(found["lm_head.weight"][0, 0]))
        assert_same(found, ones if values[-1] == 1 else twos)
    assert [value for value, _ in itertools.groupby(values)] == [1, 2]


@pytest.mark.parametrize("shards", [1, 2])
def test_an_interrupt_at_any_step_leaves_one_model(folder, shards, no_sync):
    for last in itertools.count():
        save(1, folder, 2)
        assert set(os.listdir(folder)) == usual_names(2)
        steps = itertools.count()

        def interrupt(steps=steps, last=last):
            if next(steps) == last:
                raise KeyboardInterrupt

        try:
            with before_each_step(interrupt):
                save(2, folder, shards)
            break
        except KeyboardInterrupt:
            assert value_of(folder) in (1, 2)
    assert last > 10


def test_an_adapter_is_whole_after_any_kill(tmp_path):
    folder = write_peft(tmp_path / "adapter", factors())
    torch.save(factors(), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    for state in killed_at_each_step(
        folder, lambda: wl.save(factors(seed=1), folder, overwrite=True)
    ):
        wl.open_adapter(state)
        wl.save(factors(seed=2), state, overwrite=True)
        assert sorted(os.listdir(state)) == ["adapter_config.json", "adapter_model.safetensors"]
        assert_same(load_file(state / "adapter_model.safetensors"), factors(seed=2))


def test_a_file_system_without_hard_links(folder, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    save(1, folder, 2)
    assert set(map(value_of, killed_at_each_step(folder, lambda: save(2, folder, 2)))) == {1, 2}
    assert set(os.listdir(folder)) == usual_names(2)
    assert_same(read_folder(folder), weights(2))


@pytest.mark.parametrize(("old", "new"), [(1, 1), (2, 2), (2, 1), (1, 2)])
def test_all_else_in_the_folder_is_left_alone(folder, old, new):
    save(1, folder, old)
    others = ["config.json", "optimizer.pt", "pytorch_model.bin", "adapter_model.safetensors"]
    others += [".git/HEAD", "variables/notes.txt", f"checkpoint-5/{WHOLE}", ".cache/a", "a.gguf"]
    for name in others:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    (folder / "tokenizer.json").symlink_to("config.json")
    (folder / "broken").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    (folder / "config.json").chmod(0o400)
    folder.chmod(0o750)

    def statuses():
        found = {p: p.lstat() for p in folder.rglob("*") if not p.name.startswith("model")}
        return {p: (s.st_ino, s.st_mode, s.st_ctime_ns) for p, s in found.items()}

    with open(folder / "train.log", "a", buffering=1) as log:
        log.write("1\n")
        before, own = statuses(), folder.stat()
        save(2, folder, new)
        assert statuses() == before
        log.write("2\n")
    assert (folder / "train.log").read_text() == "1\n2\n"
    assert (folder.stat().st_ino, folder.stat().st_mode) == (own.st_ino, own.st_mode)
    assert (folder / "checkpoint-5" / WHOLE).read_text() == "mine"
    assert value_of(folder) == 2


@pytest.mark.parametrize("present", [None, "config.json", ".git/HEAD", "replay_buffer.pt"])
def test_a_folder_with_no_model_needs_no_overwrite(folder, present):
    if present:
        (folder / present).parent.mkdir(exist_ok=True)
        (folder / present).write_text("{}")
    save(1, folder, 1, overwrite=False)
    assert_same(load_file(folder / WHOLE), weights(1))
    assert not present or (folder / present).read_text() == "{}"


def test_nothing_is_made_beside_a_folder_that_may_be_a_mount_point(folder, monkeypatch):
    def look():
        assert os.listdir(folder.parent) == [folder.name]

    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    with before_each_step(look):
        save(1, ".", 2, overwrite=False)
        save(2, ".", 1)
    assert value_of(".") == 2


def test_another_safetensors_file_stays_and_is_not_taken_for_the_model(folder):
    save_file(weights(9), folder / "ema.safetensors")
    with pytest.warns(UserWarning, match="keeps 'ema.safetensors'"):
        save(1, folder, 1)
    save(2, folder, 1)
    assert set(os.listdir(folder)) == {"ema.safetensors", WHOLE}
    assert value_of(folder) == 2
    assert_same(load_file(folder / "ema.safetensors"), weights(9))


@pytest.mark.parametrize("other", ["ema", "diffusion_pytorch_model"])
def test_a_second_model_beside_the_one_that_is_read_stays(folder, other):
    write_indexed(folder, f"{other}.safetensors.index.json", ["x.safetensors"], save_file)
    before = snapshot(folder)
    save_file(weights(1), folder / WHOLE)
    save(2, folder, 2)
    assert value_of(folder) == 2
    assert {n: b for n, b in snapshot(folder).items() if n not in usual_names(2)} == before


def test_of_several_formats_only_the_one_that_is_read_goes(folder):
    for name in ("pytorch_model.bin", "model.ckpt", "model.pt"):
        torch.save(weights(1), folder / name)
    save(2, folder, 1)
    assert set(os.listdir(folder)) == {WHOLE, "model.ckpt", "model.pt"}


def test_a_config_that_names_the_old_weights_is_not_left_to_hide_the_new(folder, tmp_path):
    save_file(weights(1), folder / "net.safetensors")
    (folder / "config.json").write_text('{"a": 1, "transformers_weights": "net.safetensors"}')
    with pytest.raises(wl.CheckpointError, match=r"names net\.safetensors as the weights"):
        save(2, folder, 1)
    wl.convert(folder, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"a": 1}


def test_what_old_shards_link_to_or_an_index_names_elsewhere_stays(folder, tmp_path):
    save_file(weights(1), blob := tmp_path / "blob")
    (folder / "x.safetensors").symlink_to(blob)
    (folder / "base").mkdir()
    shutil.copy(blob, folder / "base/y.safetensors")
    (folder / "notes.txt").write_text("mine")
    listed = {"a": "x.safetensors", "b": "base/y.safetensors", "c": "notes.txt"}
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}))
    save(2, folder, 1)
    assert set(snapshot(folder)) == {WHOLE, "base/y.safetensors", "notes.txt"}
    assert_same(load_file(blob), weights(1))


def test_a_broken_model_is_replaced(folder):
    save(1, folder, 3)
    (folder / INDEX).write_text("{")
    save(2, folder, 2)
    assert set(os.listdir(folder)) == usual_names(2)


@pytest.mark.parametrize("shards", [1, 2])
def test_private_weights_stay_private(folder, shards):
    save(1, folder, 1)
    (folder / WHOLE).chmod(0o600)
    save(2, folder, shards)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


def test_saves_at_the_same_time_take_turns(tmp_path, no_sync):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save(n, tmp_path / "model", n % 3 + 1), range(24)))
    assert set(os.listdir(tmp_path / "model")) == usual_names(value_of(tmp_path / "model") % 3 + 1)
    assert os.listdir(tmp_path) == ["model"]
