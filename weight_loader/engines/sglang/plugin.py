"""The `sglang.srt.plugins` entry point. Every process of every SGLang beside us runs it.

SGLang logs a plugin's exception and goes on. So the hooks are put in when they are first needed,
where an error stops the start, and only for those who have asked for us.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from ...errors import WeightLoaderError
from ..serving.folders import adapters_folder, checkpoints_folder
from ..serving.settings import NAME
from .hooks import around

TESTED_VERSION = "1.0.1"


def register() -> None:
    try:
        with _hooking():
            from sglang.srt.arg_groups.choices import add_load_format_choices

            add_load_format_choices([NAME])
            from sglang.srt.configs.load_config import LoadConfig
            from sglang.srt.managers.tokenizer_manager import TokenizerManager

            around(TokenizerManager, "__init__", _start_front)
            around(LoadConfig, "_verify_load_format", _choose_loader)
    except WeightLoaderError as error:
        logging.getLogger(f"sglang.{NAME}").error("%s", error)
        _refuse_format(error)


def _refuse_format(error: WeightLoaderError) -> None:
    """Or SGLang would only say that the name is not a valid LoadFormat."""

    def missing(_: type, value: object) -> None:
        if value == NAME:
            raise ValueError(str(error))

    with suppress(ImportError):
        from sglang.srt.configs.load_config import LoadFormat

        LoadFormat._missing_ = classmethod(missing)


@contextmanager
def _hooking() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        found = "this SGLang"
        with suppress(PackageNotFoundError):
            found = f"SGLang {version('sglang')}"
        raise WeightLoaderError(
            f"{NAME} cannot hook into {found} ({error}), so --load-format {NAME} will not start. "
            f"Install SGLang {TESTED_VERSION}, or use another load format."
        ) from error


def _choose_loader(verify: Callable[[Any], None], config: Any) -> None:
    """SGLang takes a class for a format, but no name of another's."""
    if isinstance(config.load_format, str) and config.load_format.lower() == NAME:
        config.load_format = _loader()
    verify(config)


@cache
def _loader() -> type:
    with _hooking():
        from . import loader, scheduler

        scheduler.attach()
    return loader.SglangLoader


def _start_front(initialise: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    initialise(manager, *args, **kwargs)
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    if server is not None and (adapters_folder() or checkpoints_folder()):
        with _hooking():
            # No sooner: Prometheus's client must be imported after SGLang has set it up.
            from .front import add_routes

            add_routes(server.app, manager)
