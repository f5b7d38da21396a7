"""Load a sharded model from S3, a hub and plain HTTP, with a delay on each request."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.digests import digest_all
from benchmarks.targets import Target
from benchmarks.trials import Contender, Timed

_COMMIT = "a" * 40


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("remote", __doc__)
    parser.add_argument("--gb", type=arguments.gigabytes, default=0.4, help="the model's size")
    parser.add_argument("--delay", type=float, default=20, help="ms added to each request")
    parser.add_argument("--only", choices=("s3", "hub", "http"), help="one case")
    options = parser.parse_args(argv)
    workload, rehearsal = data.llm(options.data, options.gb), data.rehearsal(options.data)
    expected = {}
    for file in workload.files:
        expected |= digest_all(load_file(file))
    folders, delay = (workload.source, rehearsal.source), options.delay / 1e3
    conditions = trials.Conditions(workload.files, workload.nbytes, spawn=options.spawn)

    runs, goals = [], []
    for name, case, bound in (
        ("s3", _from_s3, targets.REMOTE_LEVEL),
        ("hub", _from_hub, targets.REMOTE_LEVEL),
        ("http", _over_http, targets.REMOTE_SPEEDUP),
    ):
        if options.only in (None, name):
            with ExitStack() as stack:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.data)))
                contenders = case(stack, folders, scratch, delay)
                label = f"{name}, {options.delay:g} ms a request"
                runs.append(trials.compare(label, contenders, conditions, expected, options.trials))
            goals.append(Target(f"{label}, against the best peer", runs[-1].against_peer, bound))

    report.write(
        options.out / "remote",
        {f"{run.case} ({workload}), GB/s": report.comparison_table([run]) for run in runs},
        runs,
        goals,
        f"{trials.method(options.trials, options.spawn)} The servers are on loopback, on the same "
        "cores. The time includes finding the files and reading the headers. The hub is a mock, "
        "and its cache starts empty.",
        machine.describe(options.data),
    )
    return int(any(run.ours_failed for run in runs))


def _from_s3(
    stack: ExitStack, folders: Sequence[Path], scratch: Path, delay: float
) -> list[Contender]:
    from tests.sources import relay, s3_server

    if not s3_server.WEED.exists():
        raise SystemExit("The S3 server is absent: run `make .venv-s3/.made`, or pass --only.")
    endpoint = stack.enter_context(s3_server.running(scratch))
    for folder in folders:
        for file in folder.iterdir():
            s3_server.client(endpoint, retries=10).put(f"{folder.name}/{file.name}", file)
    url = stack.enter_context(relay.relaying(endpoint, lambda: (time.sleep(delay), None)))
    variables = {f"AWS_{key.upper()}": value for key, value in s3_server.KEYS.items()} | {
        "AWS_ENDPOINT_URL": url,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RUNAI_STREAMER_S3_ENDPOINT": url,
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }
    sources = [f"s3://bucket/{folder.name}" for folder in folders]
    ready = partial(partial, _rehearsed, sources, variables)
    return [
        Contender("weight_loader", "ours", ready(_ours), "obstore"),
        Contender("Run:ai streamer", "peer", ready(_runai), "runai_model_streamer_s3"),
    ]


def _from_hub(
    stack: ExitStack, folders: Sequence[Path], scratch: Path, delay: float
) -> list[Contender]:
    variables = {
        "HF_ENDPOINT": stack.enter_context(_serving(folders, delay)),
        "HF_HOME": str(scratch / "hub"),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    ready = partial(partial, _rehearsed, [f"org/{folder.name}" for folder in folders], variables)
    return [
        Contender("weight_loader", "ours", ready(_ours)),
        Contender("snapshot_download + weight_loader", "peer", ready(_snapshot_then_ours)),
        Contender("snapshot_download + safetensors", "peer", ready(_snapshot_then_safetensors)),
    ]


def _over_http(
    stack: ExitStack, folders: Sequence[Path], _scratch: Path, delay: float
) -> list[Contender]:
    url = stack.enter_context(_serving(folders, delay))
    sources = [f"{url}/org/{folder.name}/resolve/main" for folder in folders]
    ready = partial(partial, _rehearsed, sources, {})
    return [
        Contender("default threads", "ours", ready(_ours)),
        Contender("threads=1", "peer", ready(partial(_ours, threads=1))),
    ]


def _rehearsed(
    sources: Sequence[str], variables: dict[str, str], load: Callable[..., Any]
) -> Timed:
    """The user's own settings must not send a trial to a real service."""
    assert "huggingface_hub.constants" not in sys.modules, "it has read the variables already"
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(variables, AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    load(sources[1])
    if "HF_HOME" in variables:
        shutil.rmtree(variables["HF_HOME"])
    return partial(load, sources[0])


def _ours(source: str, threads: int | None = None) -> Any:
    import weight_loader

    return weight_loader.load(source, threads=threads)


def _runai(source: str) -> Any:
    from runai_model_streamer import (  # type: ignore[import-untyped]
        SafetensorsStreamer,
        list_safetensors,
    )

    with SafetensorsStreamer() as streamer:
        streamer.stream_files(list_safetensors(source), owned=True)
        return dict(streamer.get_tensors())


def _snapshot_then_ours(repo_id: str) -> Any:
    from huggingface_hub import snapshot_download

    return _ours(snapshot_download(repo_id))


def _snapshot_then_safetensors(repo_id: str) -> Any:
    from huggingface_hub import snapshot_download

    # Cloned, as the others' tensors are in memory of their own too.
    shards = map(load_file, Path(snapshot_download(repo_id)).glob("*.safetensors"))
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


@contextmanager
def _serving(folders: Sequence[Path], delay: float) -> Iterator[str]:
    """Each folder as the hub's model org/NAME."""
    models = {folder.name: {file.name: file for file in folder.iterdir()} for folder in folders}

    def tag(file: Path) -> str:
        return hashlib.sha1(os.fsencode(file)).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_: object) -> None:
            pass

        def do_GET(self) -> None:
            time.sleep(delay)
            found = re.match(r"(/api/models)?/org/([^/?]+)(?:/(\w+)/\w+/?([^?]*))?", self.path)
            files = models.get(found[2], {}) if found else {}
            if found and found[1]:
                tree = [
                    {"type": "file", "path": name, "size": file.stat().st_size, "oid": tag(file)}
                    for name, file in files.items()
                ]
                info = {
                    "id": found[2],
                    "sha": _COMMIT,
                    "siblings": [{"rfilename": n} for n in files],
                }
                body = json.dumps(tree if found[3] == "tree" else info).encode()
                self.start(200, len(body))
                self.wfile.write(body)
            elif found and found[4] in files:
                self.send_file(files[found[4]])
            else:
                self.start(404, 0)

        do_HEAD = do_GET

        def start(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
            self.send_response(status)
            for name, value in {"Content-Length": str(length), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()

        def send_file(self, path: Path) -> None:
            first, stop = 0, (size := path.stat().st_size)
            headers = {"ETag": f'"{tag(path)}"', "X-Repo-Commit": _COMMIT}
            if ranged := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                first, stop = int(ranged[1]), min(int(ranged[2]) + 1, size)
                headers["Content-Range"] = f"bytes {first}-{stop - 1}/{size}"
            self.start(206 if ranged else 200, stop - first, headers)
            if self.command == "GET":
                with path.open("rb") as file:
                    self.connection.sendfile(file, first, stop - first)

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    sys.exit(main())
