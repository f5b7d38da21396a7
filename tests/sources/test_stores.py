"""Every store here has an explicit loopback endpoint and dummy keys."""

import base64
import gzip
import logging
import pickle
import sys
import traceback

import pytest

import weight_loader as wl
from tests.sources.server import Store, isolate, serving
from tests.support import assert_same, layers, run_python, write_file, write_shards

pytest.importorskip("obstore")

TENSORS = layers(count=6, width=128)
SCHEMES = ["s3", "gs", "az"]
AZURE_KEY = base64.b64encode(b"SECRET").decode()
TOKEN = {"token": "SECRET", "expires_at": None}


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    write_shards(tmp_path / "store/bucket/model", TENSORS)
    write_file(tmp_path / "store/bucket/one.safetensors", TENSORS)
    with serving(tmp_path / "store", Store) as server:
        # Should a test's credentials be passed over, the search for others ends here too.
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
        monkeypatch.setenv("AWS_ENDPOINT", server.url)
        yield server


def options(server, scheme):
    return {
        "s3": {"endpoint": server.url, "access_key_id": "key", "secret_access_key": "SECRET"},
        "gs": {"base_url": server.url, "skip_signature": True},
        "az": {"endpoint": server.url, "account_name": "account", "account_key": AZURE_KEY},
    }[scheme]


@pytest.mark.parametrize("path", ["model", "model/model.safetensors.index.json", "one.safetensors"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_flaky_store_loads_bit_equal(server, scheme, path):
    server.fault = lambda number: {1: 503, 3: "drop", 5: "cut"}.get(number % 7)
    url = f"{scheme}://bucket/{path}"
    assert_same(wl.load(url, storage_options=options(server, scheme)), TENSORS)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_changed_object_is_an_error(server, scheme):
    url = f"{scheme}://bucket/one.safetensors"
    checkpoint = wl.open(url, storage_options=options(server, scheme))
    write_file(server.root / "bucket/one.safetensors", layers(count=6, width=128, seed=1))
    with pytest.raises(wl.CheckpointError, match=f"{url} changed"):
        checkpoint.load()


def test_a_store_that_ignores_range_gives_the_right_tensors(server):
    server.ranges = False
    assert_same(wl.load("s3://bucket/model", storage_options=options(server, "s3")), TENSORS)


def test_a_stalled_store_times_out(server):
    server.fault = lambda _: "stall"
    impatient = options(server, "s3") | {"timeout": 0.1, "retries": 1}
    with pytest.raises(wl.CheckpointError, match="did not answer in time"):
        wl.open("s3://bucket/one.safetensors", storage_options=impatient)


@pytest.mark.parametrize(("name", "cause"), [("empty", "is empty"), ("absent", "is missing")])
def test_an_empty_or_missing_object_is_named(server, name, cause):
    (server.root / "bucket/empty").touch()
    with pytest.raises(wl.CheckpointError, match=f"s3://bucket/{name} {cause}"):
        wl.open(f"s3://bucket/{name}", storage_options=options(server, "s3"))


def test_keys_come_from_an_aws_profile(server, tmp_path, monkeypatch):
    (tmp_path / ".aws").mkdir()
    keys = "[work]\naws_access_key_id = mine\naws_secret_access_key = SECRET\n"
    (tmp_path / ".aws/credentials").write_text(keys)
    (tmp_path / ".aws/config").write_text("[profile work]\nregion = eu-west-3\n")
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert_same(wl.load("s3://bucket/model"), TENSORS)
    assert "Credential=mine/" in server.requests[0][2]["Authorization"]
    assert "/eu-west-3/" in server.requests[0][2]["Authorization"]


def test_the_usual_variables_of_google_and_azure_are_understood(server, monkeypatch):
    from weight_loader.sources.store_config import store_arguments
    from weight_loader.sources.urls import parse_url

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    connection = f"AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint={server.url};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    for scheme in ("gs", "az"):
        url = f"{scheme}://bucket/model"
        # Before any request, so that a fault cannot send one to the real service.
        assert store_arguments(parse_url(url), {}).items() >= options(server, scheme).items()
        assert_same(wl.load(url), TENSORS)


@pytest.mark.parametrize("fault", [403, 503, "drop"])
def test_a_shared_access_signature_is_sent_and_never_shown(server, fault, caplog):
    caplog.set_level(logging.DEBUG)
    url = "az://bucket/model?sv=1&sig=SECRET"
    given = {"endpoint": server.url, "account_name": "account", "retries": 1}
    given |= {"msi_endpoint": server.url}
    checkpoint = wl.open(url, storage_options=given)
    assert all("sig=SECRET" in path for _, path, _ in server.requests)
    server.fault = lambda _: fault
    with pytest.raises(wl.CheckpointError) as caught:
        checkpoint.load()
    assert caught.value.__context__ is None
    texts = [*traceback.format_exception(caught.value), caplog.text, repr(checkpoint._location)]
    assert "SECRET" not in "".join(texts)


def test_an_unknown_option_is_named(server):
    with pytest.raises(ValueError, match="no option 'regoin'"):
        wl.open("s3://bucket/model", storage_options=options(server, "s3") | {"regoin": "x"})


def test_without_obstore_the_error_names_the_extra(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "weight_loader.sources.stores", raising=False)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(wl.WeightLoaderError, match=r"weight-loader\[remote\]"):
        wl.open("s3://bucket/model", storage_options=options(server, "s3"))


def test_a_forked_child_loads_or_fails_at_once_but_never_hangs(server):
    code = """
        import os, signal, sys
        import torch, weight_loader as wl
        from safetensors.torch import load_file

        torch.set_num_threads(1)
        expected = load_file(sys.argv[2])
        s3, web = wl.open("s3://bucket/model"), wl.open(sys.argv[1] + "/bucket/model")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(60)
        for checkpoint in (s3, web, wl.open("s3://bucket/one.safetensors")):
            loaded = checkpoint.load()
            assert all(torch.equal(loaded[name], expected[name]) for name in expected)
        try:
            wl.open("s3://bucket/model")
        except wl.CheckpointError as error:
            print(error, flush=True)
        os._exit(0)
    """
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "SECRET"}
    printed = run_python(code, server.url, server.root / "bucket/one.safetensors", **keys)
    assert "spawn" in printed


def test_ctrl_c_ends_an_open_or_a_load_while_the_server_stalls(server, tmp_path):
    # The server stalls for a minute, and so would the timeout: only an interrupt ends these.
    code = """
        import os, pathlib, signal, sys, threading
        import weight_loader as wl

        def interrupted(action):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                action()
            except KeyboardInterrupt:
                print("stopped")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        stall, options = pathlib.Path(sys.argv[2]), {"timeout": 600}
        for url in ("s3://bucket/model", sys.argv[1] + "/bucket/model"):
            checkpoint = wl.open(url, storage_options=options)
            interrupted(lambda: checkpoint.load(progress=lambda *_: stall.touch()))
            stall.touch()
            interrupted(checkpoint.load)
            interrupted(lambda: wl.open(url, storage_options=options))
            stall.unlink()
    """
    server.fault = lambda _: "stall" if (tmp_path / "stall").exists() else None
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "SECRET"}
    printed = run_python(code, server.url, tmp_path / "stall", timeout=50, **keys)
    assert printed.split() == ["stopped"] * 6


def test_a_search_for_credentials_that_finds_none_says_so(server):
    given = {"endpoint": server.url, "metadata_endpoint": server.url}
    with pytest.raises(wl.CheckpointError, match="no credentials were found"):
        wl.open("s3://bucket/model", storage_options=given)


def test_a_google_token_is_sent(server):
    given = {"base_url": server.url, "credential_provider": lambda: TOKEN}
    assert_same(wl.load("gs://bucket/model", storage_options=given), TENSORS)
    assert {headers["Authorization"] for *_, headers in server.requests} == {"Bearer SECRET"}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gzipped_index_is_read(server, scheme, monkeypatch):
    index, send_file = server.root / "bucket/model/model.safetensors.index.json", Store.send_file
    index.write_bytes(gzip.compress(index.read_bytes()))

    def marked(self, path):
        send_file(self, path, {"Content-Encoding": "gzip"} if path == index else {})

    monkeypatch.setattr(Store, "send_file", marked)
    loaded = wl.load(f"{scheme}://bucket/model", storage_options=options(server, scheme))
    assert_same(loaded, TENSORS)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_reply_may_lack_the_etag_that_others_have(server, scheme):
    server.fault = lambda number: setattr(server, "tags", number != 2)
    loaded = wl.load(f"{scheme}://bucket/one.safetensors", storage_options=options(server, scheme))
    assert_same(loaded, TENSORS)


def test_an_open_checkpoint_can_be_pickled(server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "SECRET")
    assert_same(pickle.loads(pickle.dumps(wl.open("s3://bucket/model"))).load(), TENSORS)
