"""Wraps SGLang's methods. Its own registry would log a hook that does not fit, and go on."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """`hook` is called in its place, with the original before the arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, hooked)
