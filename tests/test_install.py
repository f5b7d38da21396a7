"""The package as a user gets it: built from its sources, and run outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, SMOL

pytestmark = [pytest.mark.install, pytest.mark.hub]


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_the_sdist(folder):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(
    "origin", [wheel_from_the_sdist, pytest.param(git_url, marks=pytest.mark.slow)]
)
def test_the_installed_command_loads_a_real_model(tmp_path, origin):
    environment = tmp_path / "env"
    run(sys.executable, "-m", "venv", "--without-pip", environment, cwd=tmp_path)
    python = environment / "bin/python"
    # The dependencies are borrowed, but not their own path files, so the checkout stays out.
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = "install", "--no-deps", "--ignore-installed", origin(tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, *install, cwd=tmp_path)

    where = run(python, "-c", "import weight_loader; print(weight_loader.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    assert (packages / "weight_loader/py.typed").exists()
    report = run(environment / "bin/weight-loader", "load", SMOL, "--json", cwd=tmp_path)
    assert json.loads(report)["tensors"] == 272
