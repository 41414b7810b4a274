"""Replace another package's functions by wrappers."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that replaces `owner.name` by a wrapper.

    The wrapper gets the original function as its first argument. Patching again replaces the
    earlier wrapper, so wrappers never nest.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        original = getattr(original, "kcache_original", original)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(replacement)["kcache_original"] = original
        setattr(owner, name, replacement)

    return install


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    parameters = inspect.signature(function).parameters
    return [*parameters], {k: p.default for k, p in parameters.items() if p.default is not p.empty}


def by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by parameter name, with the defaults filled in."""
    names, defaults = _parameters(function)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


class ThreadState(threading.local):
    """Values that the patches share within one call of the patched package."""

    @contextmanager
    def set(self, **values: object) -> Iterator[None]:
        """Set these attributes for the duration of a `with` block."""
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)
