"""Everything that needs a real GPU, in one run and one report: the tests, then the benchmark."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import torch


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "build/gpu-check")))
    parser.add_argument("--size", default="4", metavar="GB", help="of the generated checkpoint")
    parser.add_argument("--trials", default="3")
    parser.add_argument("--tests", default="cuda", metavar="MARKS", help="pytest's -m")
    parser.add_argument("--seconds", type=float, default=540, help="for all the steps together")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU; pass PYTHON= one whose torch does")
    if lacking := [
        m for m in ("numpy", "pytest", "safetensors") if not importlib.util.find_spec(m)
    ]:
        parser.error(f"install {' and '.join(lacking)} first")

    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    (out / "load.md").unlink(missing_ok=True)
    bench = ["--device", "cuda:0", "--size", options.size, "--trials", options.trials, "--out", out]
    # Each step, and the share of the time that is left which it may take.
    steps = {
        "Tests on cuda": (["pytest", "-q", "-m", options.tests], 0.5),
        "Benchmark": (["benchmarks.load", *bench], 1.0),
    }
    deadline, passed = time.monotonic() + options.seconds, True
    report = [f"# GPU check: {torch.cuda.get_device_name(0)}, torch {torch.__version__}\n"]
    if "CUDA_DOUBLE_LIBRARY" in os.environ:
        report.append("**This ran on a double of the CUDA runtime. Its speeds mean nothing.**\n")
    for title, (arguments, share) in steps.items():
        status, printed = _run(arguments, share * (deadline - time.monotonic()))
        passed &= status == "passed"
        is_markdown = title == "Benchmark" and (out / "load.md").exists()
        body = (out / "load.md").read_text() if is_markdown else f"```\n{printed[-20_000:]}```\n"
        report.append(f"# {title}: {status}\n\n{body}")
        (out / "report.md").write_text("\n".join(report))
        print(report[-1], flush=True)
    print(f"The report is {out / 'report.md'}")
    return 0 if passed else 1


def _run(arguments: list[str], seconds: float) -> tuple[str, str]:
    command = [sys.executable, "-m", *map(str, arguments)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            command, env=offline, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
        )
    except subprocess.TimeoutExpired as late:
        return "out of time", (late.stdout or b"").decode(errors="replace") + "\n"
    return "failed" if done.returncode else "passed", done.stdout.decode(errors="replace")


if __name__ == "__main__":
    sys.exit(main())
