"""Have a served executable serialize to the bytes that it was loaded from.

XLA gets an executable wrong if it serializes one that it has deserialized.
"""

import weakref
from collections.abc import Callable
from typing import Any

from kcache.clients.frameworks.jax.calls import adapter, private


class _Origin:
    """Gives an executable's serialized form, and lives as long as the executable."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self.read = read


# By the executable's id, since XLA's objects take neither attributes nor weak references.
_origins: "weakref.WeakValueDictionary[int, _Origin]" = weakref.WeakValueDictionary()


def remember(executable: Any, read: Callable[[], bytes]) -> None:
    executable.keep_alive(origin := _Origin(read))
    _origins[id(executable)] = origin


def install() -> None:
    runtime = private("lib")._jax

    @adapter.wrap(runtime.LoadedExecutable, "serialize")
    def serialize(original: Any, executable: Any) -> Any:
        origin = _origins.get(id(executable))
        return origin.read() if origin else original(executable)

    @adapter.wrap(runtime.Client, "serialize_executable")
    def serialize_executable(original: Any, client: Any, executable: Any) -> Any:
        origin = _origins.get(id(executable))
        return origin.read() if origin else original(client, executable)
