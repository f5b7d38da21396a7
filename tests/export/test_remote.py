import pytest

import weight_loader as wl
from tests.export.outputs import read_folder
from tests.sources.s3_server import client
from tests.support import assert_same, layers, write_shards
from weight_loader.export.upload import Destination


@pytest.fixture
def source(tmp_path):
    (write_shards(tmp_path / "model", layers()) / "config.json").write_text("{}")
    return tmp_path / "model"


def keys(s3_options, prefix):
    return [entry["path"] for entry in client(s3_options["endpoint"]).list(prefix).collect()]


def test_the_index_goes_last_and_a_destination_must_be_new(
    source, s3_options, tmp_path, monkeypatch
):
    order, upload = [], Destination.upload

    def noting(self, name, path):
        assert list(path.parent.iterdir()) == [path]  # one file at a time is spooled
        order.append(name)
        upload(self, name, path)

    monkeypatch.setattr(Destination, "upload", noting)
    wl.convert(source, "s3://bucket/out", max_shard_size=5000, storage_options=s3_options)
    assert (order[0], order[-1]) == ("config.json", "model.safetensors.index.json")
    (tmp_path / "out").mkdir()
    for key in keys(s3_options, "out"):
        (tmp_path / key).write_bytes(client(s3_options["endpoint"]).get(key).bytes())
    assert_same(read_folder(tmp_path / "out"), layers())
    with pytest.raises(wl.CheckpointError, match="must be new"):
        wl.convert(source, "s3://bucket/out", overwrite=True, storage_options=s3_options)


def test_one_file_is_one_object(source, s3_options):
    wl.convert(source, url := "s3://bucket/one/a.safetensors", storage_options=s3_options)
    assert keys(s3_options, "one") == ["one/a.safetensors"]
    assert_same(wl.load(url, storage_options=s3_options), layers())


def test_a_failure_removes_what_was_sent(source, s3_options, monkeypatch):
    upload = Destination.upload

    def failing(self, name, path):
        if name.startswith("model-00002"):
            raise wl.CheckpointError("no connection")
        upload(self, name, path)

    monkeypatch.setattr(Destination, "upload", failing)
    with pytest.raises(wl.CheckpointError, match="no connection"):
        wl.convert(source, "s3://bucket/failed", max_shard_size=5000, storage_options=s3_options)
    assert keys(s3_options, "failed") == []


def test_the_hub_is_no_destination():
    with pytest.raises(ValueError, match="Write to a folder"):
        wl.save(layers(), "hf://org/model")
