"""Everything that needs a real GPU, in one run and one report. The most important step is first."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import data, machine

# Each step's title, its module and arguments, and the most seconds that it may take.
_STEPS = {
    "tests": ("Tests", ["pytest", "-q", "--continue-on-collection-errors", "--tb=short"], 130),
    "cached": ("Loads from the page cache", ["benchmarks.gpu.loads", "cached"], 180),
    "swaps": ("Swaps and updates", ["benchmarks.gpu.swaps"], 80),
    "kernels": ("Kernels", ["benchmarks.gpu.kernels"], 30),
    "first-calls": ("First calls", ["benchmarks.gpu.first_calls"], 30),
    "cold": ("Cold loads", ["benchmarks.gpu.loads", "cold", "--trials=1"], 120),
}
_TEST_PROCESSES = 6


def main() -> int:
    options = _parse()
    options.out.mkdir(parents=True, exist_ok=True)
    facts = machine.describe(options.data, "cuda:0", ["instanttensor"])
    report = [f"# GPU check\n\n{'; '.join(f'{name}: {fact}' for name, fact in facts.items())}\n"]
    if "CUDA_DOUBLE_LIBRARY" in os.environ:
        report.append("**This ran on a double of the CUDA runtime. Its speeds mean nothing.**\n")
    print(*report, sep="\n")
    deadline, passed = options.started + options.seconds, True
    for step in options.steps:
        title, (module, *arguments), most = _STEPS[step]
        if step == "tests":
            arguments += ["-m", "cuda", *options.tests]
            if importlib.util.find_spec("xdist"):
                arguments += ["-n", str(min(_TEST_PROCESSES, os.cpu_count() or 1))]
        else:
            arguments += [f"--data={options.data}", *["--tiny", "--trials=1"] * options.tiny]
        start = time.time()
        status, printed, errors = _run([module, *arguments], min(most, deadline - start))
        passed &= status == "passed"
        if step == "tests":
            printed, errors = "", printed + errors
        notes = f"\n```\n{errors[-20_000:]}```\n" if errors else ""
        report.append(f"## {title}: {status}, {time.time() - start:.0f} s\n\n{printed}{notes}")
        (options.out / "report.md").write_text("\n".join(report))
        print(report[-1], flush=True)
    print(f"The report is {options.out / 'report.md'}")
    return 0 if passed else 1


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path(os.environ.get("OUT", "build/gpu-check")))
    add("--data", type=Path, default=data.DEFAULT_ROOT, help="for 23 GB of generated checkpoints")
    add("--steps", nargs="+", choices=_STEPS, default=list(_STEPS))
    add("--tests", nargs="+", default=[], metavar="PATH", help="else all that take a device")
    add("--tiny", action="store_true", help="a toy size, whose speeds mean nothing")
    add("--seconds", type=float, default=470, help="for all the steps together")
    add(
        "--started",
        type=float,
        default=time.time(),
        help="when those seconds began, by `date +%%s`",
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; pass PYTHON= one whose torch does")
    if lacking := [m for m in ("pytest", "safetensors") if not importlib.util.find_spec(m)]:
        parser.error(f"install {' and '.join(lacking)} first")
    return options


def _run(arguments: list[str], seconds: float) -> tuple[str, str, str]:
    """Its status, its output and its errors. What it printed before it was stopped is kept."""
    if seconds <= 0:
        return "no time left", "", ""
    with tempfile.TemporaryFile() as printed, tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            stdout=printed,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = "failed" if child.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with suppress(ProcessLookupError):  # its own children would hold the GPU's memory
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        printed.seek(0)
        errors.seek(0)
        return status, *(file.read().decode(errors="replace") for file in (printed, errors))


if __name__ == "__main__":
    sys.exit(main())
