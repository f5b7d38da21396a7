"""Real SGLang on a CPU: its environment, and a server on loopback. The benchmark uses it too.

Importing SGLang is most of a start, and each of its processes does it. So unless a test asks for
`spawn`, they are all forked from one process that has imported it.
"""

import importlib
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
from contextlib import suppress
from functools import wraps

from tests.engines.serving.client import KEY, Client

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # one for each rank; only AMX kernels obey it
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
SETTINGS = {
    "host": "127.0.0.1",
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "max_total_tokens": 2048,
    "disable_overlap_schedule": True,
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "sleep_on_idle": True,
}
ADMIN_KEY = "an-admin-key-for-tests"

_PRELOAD = [
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
    "weight_loader",
    __name__,
]


class Forked:
    """Calls a function in a process group of its own, since a failing SGLang kills its group."""

    def __init__(self, function, arguments, log, environment):
        log.touch()
        multiprocessing.set_forkserver_preload(_PRELOAD)
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_run, args=(function, arguments, log, environment))
        self._process.start()

    def is_running(self):
        return self._process.is_alive()

    def join(self):
        self._process.join(300)
        return self._process.exitcode

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()


def _run(function, arguments, log, environment):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    # Or torch's TCP store would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{log}.{os.getpid()}.store"
    os.environ.update({name: str(value) for name, value in environment.items()})
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    function(*arguments)


def in_own_process(test):
    """SGLang has one configuration a process, and kills the whole process when a child fails."""

    @wraps(test)
    def run(**fixtures):
        log = fixtures["tmp_path"] / "log"
        forked = Forked(_call, (test.__module__, test.__name__, pickle.dumps(fixtures)), log, {})
        try:
            assert forked.join() == 0, log.read_text()[-6000:]
        finally:
            forked.stop()

    return run


def _call(module, name, fixtures):
    getattr(importlib.import_module(module), name).__wrapped__(**pickle.loads(fixtures))
    os._exit(0)


def _serve(flags, spawn):
    if spawn:
        os.execv(sys.executable, [sys.executable, "-m", "sglang.launch_server", *flags])
    sys.argv[1:] = flags
    runpy.run_module("sglang.launch_server", run_name="__main__")


class Server(Client):
    """It starts at once; `wait` returns when it serves. Settings in capitals are variables."""

    def __init__(self, model, log, load_format="weight_loader", spawn=False, **settings):
        super().__init__(log)
        environment = {name: settings.pop(name) for name in list(settings) if name.isupper()}
        ours = {"model_path": model, "load_format": load_format, "port": self.port}
        keys = {"api_key": KEY, "admin_api_key": ADMIN_KEY, "served_model_name": "model"}
        flags = []
        for name, value in (SETTINGS | ours | keys | settings).items():
            if value is not None:
                flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        self._forked = Forked(_serve, (flags, spawn), log, environment)

    def is_running(self):
        return self._forked.is_running()

    def __exit__(self, *_):
        self._forked.stop()

    def admin(self, path, body=None):
        """The status and the reply of one of SGLang's own routes."""
        return self.request("POST", path, body or {}, ADMIN_KEY)

    def complete(self, prompt, tokens):
        """The greedy tokens, and the log-probability of each."""
        return answer_of(self.succeed("POST", "/generate", question(prompt, tokens)))


def question(prompt, tokens):
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def answer_of(reply):
    logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    return list(tokens), list(logprobs)
