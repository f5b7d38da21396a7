"""What needs no torch starts without it."""

import re

import pytest

import weight_loader as wl
from tests.support import ROOT, run_python


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_torch(flag):
    printed = run_python(
        """
        import atexit, runpy, sys
        heavy = {"torch", "numpy", "rich.markdown"}
        atexit.register(lambda: print("heavy:", heavy & sys.modules.keys()))
        runpy.run_module("weight_loader", run_name="__main__")
        """,
        flag,
    )
    assert printed.endswith("heavy: set()\n")
    assert ("warm-start" if flag == "--help" else f"weight-loader {wl.__version__}\n") in printed


def test_the_version_is_the_packages():
    stated = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert wl.__version__ == stated[1]


def test_the_list_of_commands_says_what_each_says_of_itself():
    from typer.main import get_command

    from weight_loader.cli import _COMMANDS, app

    for name, command in get_command(app).commands.items():
        assert command.help.startswith(_COMMANDS[name])


def test_the_api_is_whole_when_it_is_imported_before_torch():
    printed = run_python(
        """
        import sys, weight_loader as wl
        assert wl.modelspec.build_metadata and "torch" not in sys.modules
        from weight_loader import *
        assert open is wl.checkpoint.open and wl.tokenizer.load_tokenizer is load_tokenizer
        assert not hasattr(wl, "absent")
        print(*(name for name in dir(wl) if name in wl.__all__ and name in globals()))
        """
    )
    assert printed.split() == sorted(wl.__all__)
