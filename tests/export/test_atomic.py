"""There is the old output or the new, and nothing else is ever lost."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest

import weight_loader as wl
from tests.export.outputs import command, read_folder, snapshot
from tests.lora.handmade import factors, write_peft
from tests.support import assert_same, layers, randn, run_python, write_file, write_shards
from weight_loader.export import atomic


@pytest.fixture
def source(tmp_path):
    return write_shards(tmp_path / "models" / "source", layers(width=128))


@pytest.fixture(params=["renameat2", "plain rename"])
def either_rename(request, monkeypatch):
    if request.param == "plain rename":
        monkeypatch.setattr(atomic, "_renameat2", lambda *_: False)


@contextmanager
def refused(tmp_path, message):
    before, names = snapshot(tmp_path), sorted(tmp_path.rglob("*"))
    with pytest.raises(wl.CheckpointError, match=message):
        yield
    assert (snapshot(tmp_path), sorted(tmp_path.rglob("*"))) == (before, names)


def test_fifty_kills_leave_the_old_output_or_the_new(tmp_path):
    code = "import runpy; runpy.run_module('tests.export.kill_at_random', run_name='__main__')"
    outcomes = run_python(code, tmp_path).split()
    assert len(outcomes) - outcomes.count("new") == 50
    assert "draft" in outcomes


def test_a_replaced_folder_keeps_its_privacy_and_no_stale_shard(source, tmp_path, either_rename):
    wl.save(layers(seed=1), out := tmp_path / "out", max_shard_size=3000)
    out.chmod(0o700)
    with refused(tmp_path, "already exists.*--force"):
        wl.convert(source, out)
    wl.convert(source, out, overwrite=True)
    assert_same(read_folder(out), layers(width=128))
    assert os.listdir(out) == ["model.safetensors"]
    assert out.stat().st_mode & 0o777 == 0o700
    assert sorted(os.listdir(tmp_path)) == ["models", "out"]


def test_an_empty_folder_needs_no_force(source, tmp_path, either_rename):
    (out := tmp_path / "out").mkdir(0o700)
    with pytest.raises(wl.CheckpointError, match="already exists"):
        wl.convert(source, out, progress=lambda *_: (out / "model.pt").write_text("theirs"))
    (out / "model.pt").unlink()
    wl.convert(source, out)
    assert_same(read_folder(out), layers(width=128))
    assert out.stat().st_mode & 0o777 == 0o700


def test_what_appears_during_the_write_is_not_replaced(source, tmp_path, either_rename):
    out = tmp_path / "out.safetensors"
    with pytest.raises(wl.CheckpointError, match="already exists"):
        wl.convert(source, out, progress=lambda *_: out.write_text("theirs"))
    assert out.read_text() == "theirs"


def test_a_live_writers_draft_is_not_swept_away(source, tmp_path):
    out, rivals = tmp_path / "out", [layers(seed=2)]

    def rival(*_):
        if rivals:
            wl.save(rivals.pop(), out)

    wl.convert(source, out, overwrite=True, progress=rival)
    assert_same(read_folder(out), layers(width=128))


def test_an_output_that_a_kill_left_aside_is_put_back(tmp_path):
    out = tmp_path / "out"
    wl.save(layers(), out)
    (draft := atomic._scratch(out) / "new").mkdir(parents=True)
    out.rename(draft.with_name("old"))
    with pytest.raises(wl.CheckpointError, match="already exists"):
        wl.save(layers(seed=1), out)
    assert_same(read_folder(out), layers())
    assert os.listdir(tmp_path) == ["out"]


def test_an_interrupt_cleans_up(source, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wl.convert(source, tmp_path / "out", progress=interrupt)
    assert os.listdir(tmp_path) == ["models"]


@pytest.mark.filterwarnings("ignore:Keras will not load")
@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.weights.h5"])
def test_a_disk_that_fills_up_leaves_the_old_output(source, tmp_path, name):
    if name.endswith(".h5"):
        pytest.importorskip("h5py")
    wl.save(layers(), tmp_path / name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with refused(tmp_path, f"{name} cannot be written.*Free some space"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            wl.convert(source, tmp_path / name, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_too_little_room_is_found_before_writing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with refused(tmp_path, r"needs 112\.1 kB, but its disk has 1\.0 kB"):
        wl.convert(source, tmp_path / "new" / "out")


@pytest.mark.parametrize(
    "dest",
    ["models/source", "models", "link", "link/../source/", "link/model-00001-of-00002.safetensors"],
)
def test_the_source_is_never_overwritten(source, tmp_path, dest):
    (tmp_path / "link").symlink_to(source)
    with refused(tmp_path, "never overwritten"):
        wl.convert(source, f"{tmp_path}/{dest}", overwrite=True)


@pytest.mark.parametrize("dest", ["models/source", "middle"])
def test_nor_is_what_the_source_links_to(source, tmp_path, dest):
    for folder, target in ((tmp_path / "middle", source), (tmp_path / "view", tmp_path / "middle")):
        folder.mkdir()
        for path in target.iterdir():
            (folder / path.name).symlink_to(path)
    with refused(tmp_path, "never overwritten"):
        wl.convert(tmp_path / "view", tmp_path / dest, overwrite=True)


@pytest.mark.parametrize("role", ["overlay", "adapter", "opened adapter", "idle adapter"])
def test_nor_is_an_overlay_or_an_adapter(source, tmp_path, role):
    (folder := tmp_path / "extra").mkdir()
    factors = {"layers.0.lora_A.weight": randn(2, 128), "layers.0.lora_B.weight": randn(128, 2)}
    file = write_file(folder / "a.safetensors", factors)
    options = {
        "overlay": {"overlays": [file]},
        "adapter": {"lora": file},
        "opened adapter": {"lora": wl.open_adapter(file)},
        "idle adapter": {"lora": {file: 0}},
    }[role]
    for dest in (file, folder):
        with refused(tmp_path, "never overwritten"):
            wl.convert(source, dest, overwrite=True, **options)


def test_a_link_to_a_file_is_replaced_and_its_target_is_kept(source, tmp_path):
    (blob := tmp_path / "blob").write_text("shared")
    (out := tmp_path / "out.safetensors").symlink_to(blob)
    wl.convert(source, out, overwrite=True)
    assert (blob.read_text(), out.is_symlink()) == ("shared", False)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["thesis.txt"], "holds no checkpoint"),
        (["model.safetensors", "checkpoint-500/model.safetensors"], "other folders"),
        (["firmware.bin", "a.jpg", "b.pdf"], "no part of a checkpoint"),
        (["sdxl.safetensors", "flux.safetensors"], "several models"),
        (["step-1.pt", "step-2.pt"], "several models"),
        (["ckpt-1.index", "ckpt-2.index", "checkpoint"], "several models"),
        (["model.safetensors", "model.gguf"], "several models"),
        (["adapter_model.safetensors", "adapter_config.json"], "holds an adapter"),
        (["model.safetensors", "optimizer.pt"], "training state"),
        (["model.safetensors", "trainer_state.json"], "training state"),
    ],
)
def test_a_folder_that_is_more_than_a_checkpoint_is_refused(source, tmp_path, names, message):
    for name in names:
        (path := tmp_path / "out" / name).parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with refused(tmp_path, message):
        wl.convert(source, tmp_path / "out", overwrite=True)


def test_the_home_and_the_current_directory_are_refused(source, tmp_path, monkeypatch):
    wl.save(layers(), out := tmp_path / "out")
    monkeypatch.setenv("HOME", str(out))
    with refused(tmp_path, "home directory"):
        wl.convert(source, out, overwrite=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(out)
    with refused(tmp_path, "current directory"):
        wl.convert(source, ".", overwrite=True)


@pytest.mark.parametrize(
    "names",
    [
        [f"model-{n:05}-of-00030.safetensors" for n in range(1, 31)],
        ["ckpt-7.index", "ckpt-7.data-00000-of-00001", "checkpoint"],
        ["saved_model.pb", "fingerprint.pb"],
    ],
)
def test_one_model_in_many_files_is_replaced_after_a_word_on_what_goes(source, tmp_path, names):
    (out := tmp_path / "out").mkdir()
    for name in (*names, "notes.md"):
        (out / name).write_text("old")
    with refused(tmp_path, "--force.*removes 'notes.md', "):
        wl.convert(source, out)
    wl.convert(source, out, overwrite=True)
    assert os.listdir(out) == ["model.safetensors"]


def test_an_adapter_replaces_an_adapter_but_not_a_model(source, tmp_path):
    adapter = write_file(tmp_path / "adapter_model.safetensors", layers())
    for _ in range(2):
        wl.convert(adapter, tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path / "out") == [adapter.name]
    with refused(tmp_path, "holds a model"):
        wl.convert(adapter, source, overwrite=True)


def test_save_replaces_only_the_weights(source, tmp_path):
    kept = {"config.json": b"{}", "tokenizer.model": b"\xff", "notes.md": b"", "assets/a": b"a"}
    (source / "assets").mkdir()
    for name, content in kept.items():
        (source / name).write_bytes(content)
    with refused(tmp_path, "removes 'model-00001[^ ]* 'model-00002[^ ]* '[^ ]*index.json'.$"):
        wl.save(layers(), source)
    wl.save(layers(), source, overwrite=True)
    assert_same(read_folder(source), layers())
    assert snapshot(source) == kept | {"model.safetensors": snapshot(source)["model.safetensors"]}


@pytest.mark.parametrize(("spec", "names"), [("out/s.json", "n.txt"), ("s.json", "out/n.txt")])
def test_a_warm_start_spares_its_spec_and_lists(tmp_path, capsys, spec, names):
    for folder in ("old", "out"):
        wl.save({"w": randn(2)}, tmp_path / folder)
    (tmp_path / names).write_text("b\na")
    features = {"g": [["a", "b"], str(tmp_path / names)]}
    (tmp_path / spec).write_text(json.dumps({"features": features, "tensors": {"w": {"0": "g"}}}))
    before, places = snapshot(tmp_path), (tmp_path / "old", tmp_path / "out")
    status, _, error = command(capsys, "warm-start", *places, "--spec", tmp_path / spec, "--force")
    assert (status, snapshot(tmp_path)) == (1, before)
    assert "never overwritten" in " ".join(error.split())


def test_weights_among_the_assets_are_not_removed(source, tmp_path):
    (inner := tmp_path / "out/assets/mine").mkdir(parents=True)
    write_file(tmp_path / "out/model.safetensors", layers())
    write_file(inner / "adapter_model.safetensors", layers())
    with refused(tmp_path, "assets/mine/adapter_model"):
        wl.convert(source, tmp_path / "out", overwrite=True)
    wl.save(layers(), tmp_path / "out", overwrite=True)
    assert_same(wl.load(inner / "adapter_model.safetensors"), layers())


def test_save_replaces_an_adapters_weights_with_factors_alone(tmp_path):
    folder = write_peft(tmp_path / "adapter", factors())
    with refused(tmp_path, "holds an adapter"):
        wl.save(layers(), folder, overwrite=True)
    for dest in (folder, tmp_path / "new", tmp_path / "new"):
        wl.save(factors(seed=1), dest, overwrite=True)
    assert_same(wl.load(folder / "adapter_model.safetensors"), factors(seed=1))
