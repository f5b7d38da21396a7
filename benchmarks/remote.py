"""Load a sharded model over HTTP with a delay on each request, beside a load on one connection."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors.torch import load_file

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.digests import digest_all
from benchmarks.targets import Target
from benchmarks.trials import Contender, Timed


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("remote", __doc__)
    parser.add_argument("--gb", type=arguments.gigabytes, default=0.4, help="the model's size")
    parser.add_argument("--delay", type=float, default=20, help="ms added to each request")
    options = parser.parse_args(argv)
    workload, rehearsal = data.llm(options.data, options.gb), data.rehearsal(options.data)
    expected = {}
    for file in workload.files:
        expected |= digest_all(load_file(file))

    with _serving(options.data, options.delay / 1e3) as url:
        ready = partial(
            partial, _rehearsed, f"{url}/{workload.source.name}", f"{url}/{rehearsal.source.name}"
        )
        contenders = [
            Contender("default threads", "ours", ready(None), "urllib3"),
            Contender("threads=1", "peer", ready(1), "urllib3"),
        ]
        conditions = trials.Conditions(workload.files, workload.nbytes, spawn=options.spawn)
        case = f"{options.delay:g} ms a request"
        run = trials.compare(case, contenders, conditions, expected, options.trials)

    report.write(
        options.out / "remote",
        {f"Loading over HTTP ({workload}), GB/s": report.comparison_table([run])},
        [run],
        [Target(f"{case}, against one connection", run.against_peer, targets.REMOTE_SPEEDUP)],
        f"{trials.method(options.trials, options.spawn)} The server is on loopback, on the same "
        "cores. The time includes finding the index and reading the headers.",
        machine.describe(options.data),
    )
    return int(any(result.problem for result in run.results))


def _rehearsed(url: str, rehearsal: str, threads: int | None) -> Timed:
    import weight_loader

    weight_loader.load(rehearsal)
    return partial(weight_loader.load, url, threads=threads)


@contextmanager
def _serving(root: Path, delay: float) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_: object) -> None:
            pass

        def do_GET(self) -> None:
            time.sleep(delay)
            path = root / self.path.lstrip("/")
            if ".." in path.parts or not path.is_file():
                self.send_response(404)
                self.send_header("Content-Length", "0")
                self.end_headers()
                return
            size = path.stat().st_size
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            last = min(last, size - 1)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            with path.open("rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)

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
