"""Fuzzes the parsers under a memory cap: python -m tests.fuzz [TARGET...] --seconds 600"""

import argparse
import faulthandler
import importlib
import resource
import tempfile
import time
from pathlib import Path

from tests.fuzz.engine import survives

MODULES = (
    "safetensors",
    "adapter_config",
    "pytorch",
    "dcp",
    "keras",
    "tensorflow_index",
    "quantisation",
)
TARGETS = {
    target.name: target
    for module in MODULES
    for target in importlib.import_module(f"tests.fuzz.{module}").TARGETS
}
HANG_SECONDS = 20


def fuzz(target, seconds, first):
    with tempfile.TemporaryDirectory(prefix=f"fuzz-{target.name}-") as name:
        folder, case, loaded = Path(name), first, 0
        print(f"{target.name}: a crash or a hang leaves its input in {folder}", flush=True)
        seeds, deadline = target.seeds(folder), time.monotonic() + seconds
        while time.monotonic() < deadline:
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            loaded += survives(target, seeds, folder, case)
            case += 1
        faulthandler.cancel_dump_traceback_later()
    print(f"{target.name}: {case - first:,} cases; {loaded:,} loaded, and the rest were refused")


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--memory", type=float, default=2, help="GB, over what the imports take")
    parser.add_argument("--first", type=int, default=0, help="the case to start from, or to repeat")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + int(options.memory * 1e9),) * 2)
    faulthandler.enable()
    for name in options.targets or TARGETS:
        fuzz(TARGETS[name], options.seconds, options.first)


if __name__ == "__main__":
    main()
