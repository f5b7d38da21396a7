"""Real vLLM on a CPU: its environment, and a server on loopback. The benchmark uses it too."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.engines.serving.client import KEY, Client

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


def download(model):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=[*_SMALL_FILES, "model.safetensors"]))


_SMALL_FILES = (
    *("config.json", "generation_config.json", "merges.txt", "vocab.json"),
    *("tokenizer.json", "tokenizer_config.json"),
)


class Server(Client):
    """It starts at once; `wait` returns when it serves."""

    def __init__(self, model, log, *arguments, **environment):
        super().__init__(log)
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

    def is_running(self):
        return self._process.poll() is None

    def __exit__(self, *_):
        self._process.terminate()  # so that it removes its shared memory
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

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
