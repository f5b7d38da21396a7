"""A file server on loopback that misbehaves on request, and can pass for a store or for the hub."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

MODIFIED = "Wed, 01 Jan 2025 00:00:00 GMT"
_CLOUDS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_", "CLOUDSDK_", "IDENTITY_", "MSI_", "BOTO_")


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (method, path with its query, headers)
        self.sent = 0  # bytes of files
        self.ranges = self.lengths = self.tags = True
        self.query = None  # the signature that every request must carry
        self.redirect = None
        # Of a request's number: None, a status, (status, headers), "drop", "cut", "stall", "short".
        self.fault = lambda number: None
        self.commit, self.gated = "a" * 40, False
        self.history = {}  # the folders of older commits
        self.lock, self.closing = threading.Lock(), threading.Event()

    def handle_error(self, *_):
        pass  # clients hang up on purpose


class Files(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.command, self.path, self.headers))
            self.fault = server.fault(len(server.requests))
        path, _, query = self.path.partition("?")
        if self.fault in ("stall", "drop"):
            self.close_connection = True
            server.closing.wait(60 if self.fault == "stall" else 0)
        elif isinstance(self.fault, int):
            self.answer(self.fault, f"cannot serve {self.path}".encode())
        elif isinstance(self.fault, tuple):
            self.answer(self.fault[0], headers=self.fault[1])
        elif server.query not in (None, query):
            self.answer(403)
        elif server.redirect:
            self.answer(302, headers={"Location": server.redirect + self.path})
        else:
            self.route(unquote(path).strip("/"), {k: v[0] for k, v in parse_qs(query).items()})

    def route(self, path, query):
        self.send_file(self.server.root / path)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, path, headers=None):
        server = self.server
        if not path.is_file():
            return self.answer(404)
        data, status, headers = path.read_bytes(), 200, dict(headers or {})
        if server.tags:
            headers |= {"ETag": f'"{digest(path)}"', "Last-Modified": MODIFIED}
        if server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return self.answer(416)
            last = min(last, len(data) - 1, first + 4999 if self.fault == "short" else last)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        if not server.lengths:
            headers |= {"Content-Length": None, "Connection": "close"}
        with server.lock:
            server.sent += len(data) if self.command == "GET" else 0
        return self.answer(status, data, headers)


class Store(Files):
    """Reads and lists as S3, Google Cloud Storage's XML API and Azure Blob Storage do."""

    def route(self, path, query):
        if "delimiter" not in query:
            return super().route(path, query)
        prefix = query.get("prefix", "")
        files = [file for file in (self.server.root / path / prefix).glob("*") if file.is_file()]
        if query.get("comp") == "list":
            entries = "".join(
                f"<Blob><Name>{prefix}{file.name}</Name><Properties><Last-Modified>{MODIFIED}"
                f"</Last-Modified><Content-Length>{file.stat().st_size}</Content-Length>"
                "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
                for file in files
            )
            body = f"<EnumerationResults><Blobs>{entries}</Blobs></EnumerationResults>"
        else:
            entries = "".join(
                f"<Contents><Key>{prefix}{file.name}</Key><Size>{file.stat().st_size}</Size>"
                "<LastModified>2025-01-01T00:00:00Z</LastModified></Contents>"
                for file in files
            )
            body = f"<ListBucketResult>{entries}</ListBucketResult>"
        return self.answer(200, body.encode())


class Hub(Files):
    """Serves the root folder as the model org/model."""

    do_HEAD = Files.do_GET

    def at(self, revision):
        history = self.server.history
        newest = self.server.commit, self.server.root
        return (revision, history[revision]) if revision in history else newest

    def route(self, path, query):
        server = self.server
        if found := re.fullmatch("api/models/org/model(?:/revision/(.+))?", path):
            commit, root = self.at(found[1])
            names = [str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()]
            info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in names]}
            self.answer(200, json.dumps(info).encode())
        elif found := re.fullmatch("org/model/resolve/([^/]+)/(.+)", path):
            commit, root = self.at(found[1])
            if server.gated:
                self.answer(401, headers={"X-Error-Code": "GatedRepo"})
            else:
                self.send_file(root / found[2], {"X-Repo-Commit": commit})
        else:
            self.answer(401)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def serving(root, handler=Files):
    root.mkdir(parents=True, exist_ok=True)
    with Server(root, handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            with suppress(OSError):
                server.shutdown()


def isolate(monkeypatch, home):
    """Hides this machine's credentials and proxies, so that a test reaches only its own server."""
    for name in list(os.environ):
        if name.startswith(_CLOUDS) or "proxy" in name.lower():
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home))
    # No credential library may look for an instance's metadata service.
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setattr("weight_loader.sources.transport._FIRST_PAUSE", 0.001)
