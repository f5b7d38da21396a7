"""The public surface, as api.txt records it. What is released stays: only add to that file.

`python -m tests.test_api > tests/api.txt` writes it again.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import weight_loader as wl
from tests.support import run_python
from weight_loader.engines.ckpt_database import LoraConfig
from weight_loader.fill.filling import LoadReport
from weight_loader.plan.load_plan import Plan
from weight_loader.plan.options import LoadOptions
from weight_loader.remap.warm import WarmStartReport

MODULES = ["", ".modelspec", ".tokenizer", ".engines.vllm", ".engines.sglang"]
RETURNED = {
    "plan()": Plan,
    "load_into()": LoadReport,
    "warm_start()": WarmStartReport,
    "get_lora_config()": LoraConfig,
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def members(name, kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for member in sorted({*vars(kind), *(field.name for field in fields)}):
        value = getattr(kind, member, None)
        if not member.startswith("_") or (
            member == "__init__" and kind in (wl.LoraSwapper, wl.CkptDatabase)
        ):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def surface():
    from typer.main import get_command

    from weight_loader.cli import app

    for module in (importlib.import_module(f"weight_loader{name}") for name in MODULES):
        for name, value in ((f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__):
            if isinstance(value, type):
                yield f"class {name}({value.__base__.__name__})"
                yield from members(name, value)
            else:
                yield name + signature(value)
    for name, kind in RETURNED.items():
        yield from members(name, kind)
    yield from (f"option {name}" for name in LoadOptions.__annotations__)
    for name, command in sorted(get_command(app).commands.items()):
        for parameter in command.params:
            usage = "required" if parameter.required else f"default {parameter.default}"
            yield f"weight-loader {name} {' '.join(parameter.opts)} ({usage})"


def test_the_public_surface_is_as_recorded():
    pytest.importorskip("typer")
    assert list(surface()) == Path(__file__).with_name("api.txt").read_text().splitlines()


def test_importing_starts_no_thread_and_imports_nothing_optional():
    printed = run_python(
        """
        import os, sys, numpy, torch
        before = set(sys.modules), os.listdir("/proc/self/task")
        import weight_loader
        new = {name.partition(".")[0] for name in set(sys.modules) - before[0]}
        print(sorted(new - sys.stdlib_module_names - {"numpy"}))
        print(os.listdir("/proc/self/task") == before[1])
        print(torch.cuda.is_initialized())
        """
    )
    assert printed.split() == ["['weight_loader']", "True", "False"]


if __name__ == "__main__":
    print(*surface(), sep="\n")
