"""What the patches share: how a function is replaced, and which way a module has gone."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kcache.clients.cupy.handler import Compiled, Handler, NotStored, NvccCall
from kcache.clients.fallback import Declined
from kcache.clients.nvrtc_calls import NvrtcCall


class _Route(threading.local):
    """Which way the module that this thread is making has gone."""

    ours = False
    is_unnamed = False  # stock CuPy would name the source by a hash, in a new, empty folder
    declined: Declined | None = None
    only_looks = False  # in the store or in CuPy's cache, with no compile and no miss
    probing = False  # CuPy compiles an empty source, to learn the compiler's version
    has_jitified = False
    is_creating = False  # a program, which needs no NVRTC if kcache answers for it
    compiled: Compiled | None = None  # for the link that may follow

    @contextmanager
    def set(self, **values: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


route = _Route()


def cupy_compiler() -> Any:
    # Not `from cupy.cuda import compiler`: this runs while CuPy is still being imported.
    return sys.modules["cupy.cuda.compiler"]


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function, or an earlier replacement, by one that is handed the original."""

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
    names, defaults = _parameters(function)
    return defaults | dict(zip(names, args, strict=False)) | kwargs


def answer(handler: Handler, source: str, call: NvrtcCall | NvccCall | Declined) -> Compiled | None:
    """None once CuPy may go ahead and compile it by itself."""
    call = route.declined or call
    result = call if isinstance(call, Declined) else handler.compile(call, route.only_looks)
    if isinstance(result, Compiled):
        return result
    if route.only_looks:
        raise NotStored
    if not route.declined:
        handler.bypassed(result)
    handler.before_stock_compile(source, result)
    return None
