"""Real vLLM on a CPU: its environment, and a server on loopback. The benchmark uses it too."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_PLUGINS": "weight_loader",
}
KEY = "a-key-for-tests"

_START_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def download(model):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=[*_SMALL_FILES, "model.safetensors"]))


_SMALL_FILES = (
    *("config.json", "generation_config.json", "merges.txt", "vocab.json"),
    *("tokenizer.json", "tokenizer_config.json"),
)


class Server:
    """It starts at once; `wait` returns when it serves."""

    def __init__(self, model, log, *arguments, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.log = log
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
        command += ["--host", "127.0.0.1", "--port", self.port, "--api-key", KEY]
        command += ["--served-model-name", "model", "--enforce-eager", "--max-model-len", 512]
        variables = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | environment
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*map(str, [*command, *arguments])],
                env={name: str(value) for name, value in variables.items()},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()  # so that it removes its shared memory
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def wait(self):
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self.request("GET", "/v1/models")[0] == 200:
                    return self
            time.sleep(0.5)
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

    def complete(self, prompt, tokens, **more):
        """The greedy tokens, and the log-probability of each."""
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"logprobs": 0, "return_token_ids": True, "ignore_eos": True} | more
        choice = self.succeed("POST", "/v1/completions", body)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def io_counter(self, field):
        """A field of /proc/PID/io, summed over the server's processes."""
        import psutil

        server = psutil.Process(self._process.pid)
        processes = [server, *server.children(recursive=True)]
        return sum(getattr(process.io_counters(), field) for process in processes)
