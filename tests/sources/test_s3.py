"""Against a real S3 server."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

import weight_loader as wl
from tests.sources.relay import relaying
from tests.sources.s3_server import client
from tests.sources.server import serving
from tests.support import assert_same, layers, open_resources, random_bits, write_file, write_shards
from weight_loader.export.upload import Destination

obstore = pytest.importorskip("obstore")


TENSORS = layers(count=6, width=256)


def test_a_sharded_model_loads_bit_equal_with_the_usual_variables(
    s3_options, tmp_path, monkeypatch
):
    for file in write_shards(tmp_path / "model", TENSORS, 3).iterdir():
        client(s3_options["endpoint"]).put(f"my models/a+b/{file.name}", file)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_options["endpoint"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    assert_same(wl.load("s3://bucket/my models/a+b", staging_bytes=1 << 20), TENSORS)


def test_a_presigned_url_loads(s3_options, tmp_path):
    store = client(s3_options["endpoint"])
    store.put("a b+c.safetensors", write_file(tmp_path / "file", TENSORS))
    url = obstore.sign(store, "GET", "a b+c.safetensors", timedelta(minutes=5))
    assert_same(wl.load(url), TENSORS)


def test_a_replaced_object_is_an_error(s3_options, tmp_path):
    store = client(s3_options["endpoint"])
    store.put("replaced.safetensors", write_file(tmp_path / "old", TENSORS))
    checkpoint = wl.open("s3://bucket/replaced.safetensors", storage_options=s3_options)
    store.put("replaced.safetensors", write_file(tmp_path / "new", layers(6, 256, seed=1)))
    with pytest.raises(wl.CheckpointError, match="changed after it was opened"):
        checkpoint.load()


def test_a_base_in_a_store_takes_an_overlay_from_the_web(s3_options, tmp_path):
    client(s3_options["endpoint"]).put("base.safetensors", write_file(tmp_path / "base", TENSORS))
    newer = {"norm.weight": torch.ones(256)}
    with serving(tmp_path) as server:
        overlay = f"{server.url}/{write_file(tmp_path / 'over.safetensors', newer).name}"
        loaded = wl.load(
            "s3://bucket/base.safetensors", overlays=overlay, storage_options=s3_options
        )
        assert_same(loaded, TENSORS | newer)
        assert not any("SECRET" in str(request) for request in server.requests)
        with pytest.raises(ValueError, match="over HTTP the keys are"):
            wl.open(overlay, storage_options=s3_options)


@pytest.mark.timeout(120)
def test_200_loads_through_random_faults_are_right_and_leave_no_thread(s3_options, tmp_path):
    tensors, store = layers(count=4, width=128), client(s3_options["endpoint"])
    for file in write_shards(tmp_path / "model", tensors).iterdir():
        store.put(f"faults/{file.name}", file)
    store.put("faults.safetensors", write_file(tmp_path / "one", tensors))
    assert_same(wl.load("s3://bucket/faults", storage_options=s3_options), tensors)
    before, dice, chosen = open_resources()[1], random.Random(20), Counter()
    shares = {None: 77, "reset": 6, "cut": 6, "stall": 1, 429: 5, 503: 5}

    def choose():
        [fault] = dice.choices(list(shares), list(shares.values()))
        chosen[fault] += 1
        # Before the reply, in its head, or in its body.
        after = dice.randrange(dice.choice([1, 400, 20_000]))
        return fault, after if isinstance(fault, str) else None

    def load(number):
        patient = {"timeout": 0.3, "retries": 30}
        if number % 2:
            url, options = "s3://bucket/faults", s3_options | patient | {"endpoint": endpoint}
        else:
            url, options = signed, patient
        return wl.load(url, storage_options=options, threads=4, staging_bytes=1 << 19)

    with relaying(s3_options["endpoint"], choose) as endpoint, ThreadPoolExecutor(4) as pool:
        signed = obstore.sign(client(endpoint), "GET", "faults.safetensors", timedelta(hours=1))
        for loaded in pool.map(load, range(200)):
            assert_same(loaded, tensors)
    assert min(chosen[fault] for fault in shares) >= 5
    assert not [thread for thread in threading.enumerate() if thread.name == "weight-loader"]
    assert open_resources()[1] <= before


def test_a_wrong_key_is_denied(s3_options):
    with pytest.raises(wl.CheckpointError, match=r"denied \(HTTP 403, SignatureDoesNotMatch\)"):
        wl.open("s3://bucket/model", storage_options=s3_options | {"secret_access_key": "wrong"})


def test_uploads_arrive_whole_and_their_place_is_no_longer_new(s3_options, tmp_path, monkeypatch):
    monkeypatch.setattr("weight_loader.export.upload._PART_BYTES", 5 << 20)
    large = write_file(tmp_path / "large", {"w": random_bits((11 << 20,), torch.uint8)})
    destination = Destination("s3://bucket/uploaded", s3_options)
    destination.check_new()
    destination.upload("large", large)
    (small := tmp_path / "small").write_bytes(b"ab")
    destination.upload("small", small)
    store = client(s3_options["endpoint"])
    assert store.get("uploaded/large").bytes() == large.read_bytes()
    assert store.get("uploaded/small").bytes() == b"ab"
    for url in ("s3://bucket/uploaded", "s3://bucket/uploaded/", "s3://bucket/uploaded/large"):
        with pytest.raises(wl.CheckpointError, match="already exists"):
            Destination(url, s3_options).check_new()
    destination.remove(["large", "small"])
    destination.check_new()


def test_an_upload_whose_file_fails_leaves_no_object(s3_options, tmp_path, monkeypatch):
    destination = Destination("s3://bucket/failed.safetensors", s3_options)
    monkeypatch.setattr("weight_loader.export.upload._PART_BYTES", 1)  # so it is sent in parts
    with pytest.raises(IsADirectoryError):
        destination.upload(None, tmp_path)
    destination.check_new()
