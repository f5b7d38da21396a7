"""The `vllm.general_plugins` entry point. Every process of every vLLM beside us runs it."""

import logging
from functools import wraps
from typing import Any

from ..serving.settings import METHOD, NAME


def register() -> None:
    try:
        _register()
    except Exception:  # a vLLM that we do not fit must still serve those who do not use us
        logging.getLogger(f"vllm.{NAME}").exception("%s does not fit this vLLM, and is off.", NAME)


def _register() -> None:
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.worker.worker_base import WorkerBase

    from . import worker
    from .loader import WeightLoader

    if hasattr(WorkerBase, METHOD):
        return
    register_model_loader(NAME)(WeightLoader)
    setattr(WorkerBase, METHOD, worker.answer)
    initialise = WorkerBase.__init__

    # The methods to wrap belong to each platform's subclass, which is not imported yet.
    @wraps(initialise)
    def initialise_and_attach(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if getattr(getattr(self, "load_config", None), "load_format", None) == NAME:
            worker.attach(self)

    WorkerBase.__init__ = initialise_and_attach
