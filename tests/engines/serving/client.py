"""The client of a real server on loopback, whichever its engine."""

import json
import socket
import time
import urllib.error
import urllib.request
from contextlib import suppress

KEY = "a-key-for-tests"

_START_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    """A subclass starts the server on `port`, and has `is_running` and `__exit__`."""

    def __init__(self, log):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.log = log

    def __enter__(self):
        return self

    def wait(self):
        deadline = time.monotonic() + _START_SECONDS
        while self.is_running() and time.monotonic() < deadline:
            with suppress(OSError):
                if self.request("GET", "/v1/models")[0] == 200:
                    return self
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-6000:]}")

    def send(self, method, path, body=None, key=KEY):
        """The open reply, whatever its status."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        url = f"http://127.0.0.1:{self.port}{path}"
        try:
            return _DIRECT.open(
                urllib.request.Request(url, data, headers, method=method), None, 300
            )
        except urllib.error.HTTPError as error:
            return error

    def request(self, method, path, body=None, key=KEY):
        with self.send(method, path, body, key) as reply:
            return reply.status, json.load(reply)

    def succeed(self, method, path, body=None):
        status, reply = self.request(method, path, body)
        if status != 200:
            raise RuntimeError(f"{method} {path} gave {status}: {reply}")
        return reply

    def swap(self, strengths):
        return self.succeed("PUT", "/v1/weight_loader/active", strengths)
