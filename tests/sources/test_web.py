import gzip
import itertools
import logging
import shutil
import ssl
import subprocess
import threading
import time
import traceback

import pytest
import torch

import weight_loader as wl
from tests.sources.server import Files, isolate, serving
from tests.support import assert_same, layers, run_python, write_file, write_shards
from weight_loader.sources import resolve

TENSORS = layers(count=6, width=256)
SMALL_READS = {"staging_bytes": 1 << 20}
SHARD = "model-00002-of-00002.safetensors"


@pytest.fixture
def server(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    write_shards(tmp_path / "www/my model", TENSORS)
    write_file(tmp_path / "www/one.safetensors", TENSORS)
    with serving(tmp_path / "www") as server:
        yield server


@pytest.mark.parametrize(
    "path",
    ["my%20model", "my model/", "my%20model/model.safetensors.index.json", "one.safetensors"],
)
def test_a_url_names_a_folder_an_index_or_a_file(server, path):
    assert_same(wl.load(f"{server.url}/{path}"), TENSORS)


def test_an_update_from_a_url_is_whole_or_nothing(server):
    old = layers(count=6, width=256, seed=1)
    swapper = wl.LoraSwapper(model := {name: tensor.clone() for name, tensor in old.items()})
    opened = wl.open(f"{server.url}/my%20model")
    (server.root / "my model" / SHARD).unlink()
    with pytest.raises(wl.CheckpointError, match=SHARD):
        swapper.update(opened)
    assert_same(model, old)
    swapper.update(f"{server.url}/one.safetensors")
    assert_same(model, TENSORS)


def test_a_file_needs_no_ending(server):
    write_file(server.root / "blob", TENSORS)
    assert_same(wl.load(f"{server.url}/blob"), TENSORS)


def test_remote_tensors_are_cast_and_sliced(server, device):
    name, part = "layers.1.weight", (slice(None), slice(8, 40))
    options = {"names": name, "slices": {name: part}, "dtype": torch.float32, "device": device}
    loaded = wl.load(f"{server.url}/one.safetensors", **options)
    assert_same(loaded, {name: TENSORS[name][part].float()})


def test_a_folder_lists_the_standard_files_that_exist(server):
    (server.root / "my model/config.json").write_text("{}")
    (server.root / "my model/tokenizer.json").write_text("<!DOCTYPE html> not found")
    names = resolve(f"{server.url}/my model").folder.names()
    assert names == ["config.json", "model.safetensors.index.json"]


def test_opening_fetches_headers_and_a_prefix_only_its_own_bytes(server):
    checkpoint = wl.open(f"{server.url}/my model")
    assert server.sent < 4096
    server.sent = 0
    loaded = checkpoint.load("layers.4")
    assert_same(loaded, {name: TENSORS[name] for name in ("layers.4.weight", "layers.4.bias")})
    assert server.sent < 1.01 * sum(tensor.nbytes for tensor in loaded.values())


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_cut_bodies_and_503s_are_retried(server, ranges):
    server.ranges = ranges
    server.fault = lambda number: {1: 503, 4: "drop", 6: "cut", 8: "short"}.get(number % 11)
    assert_same(wl.load(f"{server.url}/my model", **SMALL_READS), TENSORS)


def test_a_stalled_request_times_out_and_is_retried(server):
    server.fault = lambda number: "stall" if number == 2 else None
    assert_same(wl.load(f"{server.url}/one.safetensors", storage_options={"timeout": 0.3}), TENSORS)


def test_retries_are_bounded(server):
    server.fault = lambda _: 503
    with pytest.raises(wl.CheckpointError, match=r"one\.safetensors.*HTTP 503"):
        wl.open(f"{server.url}/one.safetensors", storage_options={"retries": 2})
    assert len(server.requests) == 3


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_range_is_not_asked_once_a_read(server, lengths):
    server.ranges, server.lengths = False, lengths
    assert_same(wl.load(f"{server.url}/one.safetensors", **SMALL_READS), TENSORS)
    assert len(server.requests) <= 5


@pytest.mark.parametrize("change", ["rewritten", "removed", "resized with no ETag"])
def test_a_changed_object_is_found_before_anything_is_written(server, change):
    server.tags = change != "resized with no ETag"
    checkpoint = wl.open(f"{server.url}/my model")
    shard = server.root / "my model" / SHARD
    if change == "removed":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-2] + (b"xx" if server.tags else b"x"))
    views = {name: torch.zeros_like(tensor) for name, tensor in TENSORS.items()}
    with pytest.raises(wl.CheckpointError, match=f"{SHARD} changed"):
        checkpoint.load_into(views)
    assert not any(view.any() for view in views.values())


def test_an_object_that_changes_in_mid_load_is_an_error(server):
    def fault(number):
        if number == 10:
            write_file(server.root / "one.safetensors", layers(count=6, width=256, seed=1))

    server.fault = fault
    with pytest.raises(wl.CheckpointError, match="changed after it was opened"):
        wl.load(f"{server.url}/one.safetensors", threads=1, staging_bytes=1 << 18)


@pytest.mark.parametrize(("keep", "cause"), [(0, "is empty"), (5, "cut short"), (-9, "cut short")])
def test_a_truncated_object_is_an_error(server, keep, cause):
    file = server.root / "one.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(wl.CheckpointError, match=cause):
        wl.open(f"{server.url}/one.safetensors")


@pytest.mark.parametrize("path", ["absent.safetensors", "absent", "absent/"])
def test_a_missing_object_is_named(server, path):
    with pytest.raises(wl.CheckpointError, match=r"absent\S* (is missing|has no file)"):
        wl.open(f"{server.url}/{path}")


@pytest.mark.parametrize("fault", [403, 404, 503, "drop", "cut"])
def test_a_signed_url_works_and_its_secrets_never_show(server, fault, caplog):
    caplog.set_level(logging.DEBUG)
    server.query = "X-Signature=SECRET%2Fa%3D&b=1"
    url = server.url.replace("//", "//me:SECRET@") + "/my%20model?" + server.query
    checkpoint = wl.open(url, storage_options={"retries": 1})
    assert_same(checkpoint.load(), TENSORS)
    assert server.requests[0][2]["Authorization"] == "Basic bWU6U0VDUkVU"
    server.fault = lambda _: fault
    with pytest.raises(wl.CheckpointError) as caught:
        checkpoint.load()
    assert caught.value.__context__ is None
    texts = [*traceback.format_exception(caught.value), caplog.text, repr(checkpoint)]
    texts += [repr(checkpoint._location), *map(repr, checkpoint.values())]
    assert "SECRET" not in "".join(texts)


@pytest.mark.parametrize("url", ["ftp://me:SECRET@127.0.0.1/a", "http://me:SEC/RET@127.0.0.1/a"])
def test_a_url_that_is_not_valid_is_not_shown(url):
    with pytest.raises(ValueError, match="://") as caught:
        wl.open(url)
    assert "SEC" not in str(caught.value)


def test_headers_go_to_the_named_host_and_not_past_a_redirect(server, tmp_path):
    with serving(tmp_path / "front") as front:
        front.redirect = server.url
        options = {"headers": {"X-Token": "t"}}
        assert_same(wl.load(f"{front.url}/one.safetensors", storage_options=options), TENSORS)
    assert {headers["X-Token"] for *_, headers in front.requests} == {"t"}
    assert {headers["X-Token"] for *_, headers in server.requests} == {None}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_needs_a_trusted_certificate(server, tmp_path, monkeypatch):
    from weight_loader.sources import web

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    command += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = server.url.replace("http", "https") + "/one.safetensors"
    with pytest.raises(wl.CheckpointError, match="its certificate failed"):
        wl.open(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    web._pool.cache_clear()
    assert_same(wl.load(url), TENSORS)


def test_the_proxy_of_the_environment_is_used(server, tmp_path, monkeypatch):
    with serving(tmp_path / "proxy") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        with pytest.raises(wl.CheckpointError, match="is missing"):
            wl.open(f"{server.url}/one.safetensors")
        assert [path for _, path, _ in proxy.requests] == [f"{server.url}/one.safetensors"]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert_same(wl.load(f"{server.url}/one.safetensors"), TENSORS)


def test_as_many_reads_are_in_flight_as_there_are_threads(server):
    checkpoint = wl.open(f"{server.url}/one.safetensors")
    together, numbers = threading.Barrier(8, timeout=10), itertools.count()

    class Gathering(Files):
        def route(self, path, query):
            if self.headers["Range"] != "bytes=0-63" and next(numbers) < together.parties:
                together.wait()
            super().route(path, query)

    with serving(server.root, Gathering) as gathering:
        server.redirect = gathering.url
        assert_same(checkpoint.load(threads=8, **SMALL_READS), TENSORS)
    assert not together.broken


@pytest.mark.parametrize("ranges", [True, False])
def test_a_pytorch_file_loads_from_a_folder(server, ranges):
    server.ranges = ranges
    torch.save(TENSORS, server.root / "pytorch_model.bin")
    assert_same(wl.load(server.url), TENSORS)


def test_an_unknown_option_is_refused(server):
    with pytest.raises(ValueError, match="has 'timeuot', but over HTTP the keys are 'timeout'"):
        wl.open(f"{server.url}/one.safetensors", storage_options={"timeuot": 1})


@pytest.mark.parametrize("last", [None, 1 << 30])
def test_a_wrong_content_range_is_not_taken_for_a_lost_connection(server, monkeypatch, last):
    checkpoint, answer = wl.open(f"{server.url}/one.safetensors"), Files.answer

    def from_zero(self, status, body, headers):
        size = headers["Content-Range"].partition("/")[2]
        stated = f"bytes 0-{last or len(body) - 1}/{size}"
        answer(self, status, body, headers | {"Content-Range": stated})

    monkeypatch.setattr(Files, "answer", from_zero)
    with pytest.raises(wl.CheckpointError, match="Content-Range"):
        checkpoint.load()


@pytest.mark.parametrize(("asked", "least"), [("30", 30), ("soon", 0)])
def test_retry_after_is_obeyed(server, monkeypatch, asked, least):
    monkeypatch.setattr("weight_loader.sources.transport.pause", (pauses := []).append)
    server.fault = lambda number: (429, {"Retry-After": asked}) if number == 2 else None
    assert_same(wl.load(f"{server.url}/one.safetensors"), TENSORS)
    assert pauses == [least]


def test_a_wait_of_hours_is_an_error_at_once(server):
    server.fault = lambda _: (503, {"Retry-After": 7200})
    with pytest.raises(wl.CheckpointError, match=r"asks for a wait of 7,200 seconds\.$"):
        wl.open(f"{server.url}/one.safetensors")
    assert len(server.requests) == 1


@pytest.mark.parametrize("refusal", [503, "drop"])
def test_fewer_connections_are_used_when_the_server_refuses_more(server, refusal):
    slots, refused = threading.Semaphore(2), []

    class Limited(Files):
        def handle(self):
            self.is_admitted = slots.acquire(blocking=False)
            try:
                super().handle()
            finally:
                if self.is_admitted:
                    slots.release()

        def route(self, path, query):
            if self.is_admitted:
                time.sleep(0.005)
                return super().route(path, query)
            refused.append(path)
            self.close_connection = True
            return refusal == 503 and self.answer(503, headers={"Connection": "close"})

    with serving(server.root, Limited) as limited:
        assert_same(wl.load(f"{limited.url}/one.safetensors", **SMALL_READS), TENSORS)
    assert 0 < len(refused) < len(limited.requests) / 2


def test_retries_are_not_counted_while_bytes_keep_coming(server):
    checkpoint = wl.open(f"{server.url}/one.safetensors", storage_options={"retries": 1})
    server.requests.clear()
    server.fault = lambda number: "cut" if 1 < number < 12 else None
    assert_same(checkpoint.load(threads=1), TENSORS)


def test_retries_are_not_counted_while_other_requests_advance(monkeypatch):
    from weight_loader.sources import transport

    patience, tries = transport.Patience(retries=1), itertools.count()
    monkeypatch.setattr(transport, "pause", lambda _: transport.retrying("b", patience, int))

    def attempt():
        if (number := next(tries)) < 5:
            raise transport.refusal(503, {})
        return number

    assert transport.retrying("a", patience, attempt) == 5


def test_a_redirect_is_followed_again_when_its_signature_has_expired(server, tmp_path):
    server.fault = lambda number: {1: 403, 4: 400}.get(number)
    with serving(tmp_path / "front") as front:
        front.redirect = server.url
        assert_same(wl.load(f"{front.url}/one.safetensors"), TENSORS)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_gzipped_index_is_read(server, monkeypatch, ranges):
    index, send_file = server.root / "my model/model.safetensors.index.json", Files.send_file
    index.write_bytes(gzip.compress(index.read_bytes()))

    def marked(self, path):
        send_file(self, path, {"Content-Encoding": "gzip"} if path == index else {})

    monkeypatch.setattr(Files, "send_file", marked)
    server.ranges = ranges
    assert_same(wl.load(f"{server.url}/my model"), TENSORS)


@pytest.mark.parametrize("parity", [0, 1])
def test_replies_may_lack_the_etag_that_others_have(server, parity):
    server.fault = lambda number: setattr(server, "tags", number % 2 == parity)
    checkpoint = wl.open(f"{server.url}/one.safetensors")
    assert_same(checkpoint.load(threads=1, **SMALL_READS), TENSORS)
    write_file(server.root / "one.safetensors", layers(count=6, width=256, seed=1))
    with pytest.raises(wl.CheckpointError, match="changed"):
        checkpoint.load(threads=1, **SMALL_READS)


def test_at_exit_no_thread_of_an_open_stream_is_left_in_native_code(server):
    # One that returns from it while the interpreter ends aborts the process, but only at times.
    code = """
        import atexit, sys, threading, time

        inside, entered = [], threading.Event()
        atexit.register(lambda: print(len(inside)))  # the last to run

        from weight_loader import _core, open

        def slowly(*arguments, scatter=_core.scatter):
            inside.append(None)
            if is_ending:
                entered.set()
                time.sleep(0.5)
            scatter(*arguments)
            inside.pop()

        [reader] = [module for name, module in sys.modules.items() if "remote_reader" in name]
        reader.scatter, is_ending = slowly, False
        stream = open(sys.argv[1]).stream(threads=1, staging_bytes=1 << 20)
        next(stream)
        is_ending = True
        assert entered.wait(30)
    """
    server.fault = lambda _: time.sleep(0.02)
    assert run_python(code, f"{server.url}/one.safetensors") == "0\n"
