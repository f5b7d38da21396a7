"""Against a real S3 server, SeaweedFS, on loopback. `make .venv-s3/.made` installs it."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import weight_loader as wl
from tests.sources.server import isolate
from tests.support import ROOT, assert_same, layers, random_bits, write_file, write_shards
from weight_loader.sources.upload import Destination

obstore = pytest.importorskip("obstore")

WEED = ROOT / ".venv-s3/bin/weed"
pytestmark = pytest.mark.skipif(not WEED.exists(), reason="needs `make .venv-s3/.made`")

TENSORS = layers(count=6, width=256)
KEYS = {"access_key_id": "key", "secret_access_key": "SECRET"}


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": "key", "secretKey": "SECRET"}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    flags = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("wb") as log:
        env = {"HOME": str(folder), "TMPDIR": str(folder)}
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 90
        with pytest.MonkeyPatch.context() as patch:
            isolate(patch, folder)
            while not is_ready(url):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.3)
        yield url
    finally:
        server.kill()
        server.wait()
        for service in services:  # it puts these in /tmp, whatever TMPDIR says
            port = ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


def client(endpoint):
    arguments = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
    return obstore.store.S3Store("bucket", endpoint=endpoint, **KEYS, **arguments)


def is_ready(endpoint):
    try:
        client(endpoint).put("ready", b"yes")  # an administrator's first write makes the bucket
    except (obstore.exceptions.BaseError, OSError):
        return False
    return True


@pytest.fixture
def options(endpoint, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    return {"endpoint": endpoint, **KEYS}


def test_a_sharded_model_loads_bit_equal_with_the_usual_variables(options, tmp_path, monkeypatch):
    for file in write_shards(tmp_path / "model", TENSORS, 3).iterdir():
        client(options["endpoint"]).put(f"my models/a+b/{file.name}", file)
    monkeypatch.setenv("AWS_ENDPOINT_URL", options["endpoint"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    assert_same(wl.load("s3://bucket/my models/a+b", staging_bytes=1 << 20), TENSORS)


def test_a_presigned_url_loads(options, tmp_path):
    store = client(options["endpoint"])
    store.put("a b+c.safetensors", write_file(tmp_path / "file", TENSORS))
    url = obstore.sign(store, "GET", "a b+c.safetensors", timedelta(minutes=5))
    assert_same(wl.load(url), TENSORS)


def test_a_replaced_object_is_an_error(options, tmp_path):
    store = client(options["endpoint"])
    store.put("replaced.safetensors", write_file(tmp_path / "old", TENSORS))
    checkpoint = wl.open("s3://bucket/replaced.safetensors", storage_options=options)
    store.put("replaced.safetensors", write_file(tmp_path / "new", layers(6, 256, seed=1)))
    with pytest.raises(wl.CheckpointError, match="changed after it was opened"):
        checkpoint.load()


def test_a_wrong_key_is_denied(options):
    with pytest.raises(wl.CheckpointError, match=r"denied \(HTTP 403, SignatureDoesNotMatch\)"):
        wl.open("s3://bucket/model", storage_options=options | {"secret_access_key": "wrong"})


def test_uploads_arrive_whole_and_their_place_is_no_longer_new(options, tmp_path, monkeypatch):
    monkeypatch.setattr("weight_loader.sources.upload._PART_BYTES", 5 << 20)
    large = write_file(tmp_path / "large", {"w": random_bits((11 << 20,), torch.uint8)})
    destination = Destination("s3://bucket/out", options)
    destination.check_new()
    destination.upload("large", large)
    destination.upload("streamed", iter([b"a", b"b"]))
    store = client(options["endpoint"])
    assert store.get("out/large").bytes() == large.read_bytes()
    assert store.get("out/streamed").bytes() == b"ab"
    for url in ("s3://bucket/out", "s3://bucket/out/", "s3://bucket/out/large"):
        with pytest.raises(wl.CheckpointError, match="already exists"):
            Destination(url, options).check_new()
    destination.remove(["large", "streamed"])
    destination.check_new()


def test_an_upload_whose_data_fails_leaves_no_object(options):
    def data():
        yield b"a"
        raise KeyError("the source failed")

    destination = Destination("s3://bucket/failed.safetensors", options)
    with pytest.raises(KeyError, match="the source failed"):
        destination.upload(None, data())
    destination.check_new()
