"""A fast, GPU-aware weight loader for LLM serving."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# torch takes seconds to import, and `weight-loader --help` does not need it. So the API is imported
# at its first use, unless torch is there already: then a first load should not pay for our import.
if TYPE_CHECKING or "torch" in sys.modules:
    from ._api import *  # noqa: F403
    from ._api import __all__ as __all__
else:

    def __getattr__(name):
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        api = import_module(f"{__name__}._api")
        globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
