"""What the patches of Triton share: the call that is under way, and what may take it over."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.frameworks.artifacts import ArtifactRequest
from kcache.clients.patching import ThreadState

adapter = Adapter("triton")


class Written:
    """The files that one call of `triton.compile` writes into Triton's folder."""

    def __init__(self) -> None:
        self.key = ""  # Triton's own, which names their folder
        self.files: dict[str, bytes] = {}


class Tuning(NamedTuple):
    """A tuning that Triton's cache manager is to look up, and to store if it is made."""

    request: ArtifactRequest  # without its key
    is_asked_for: bool  # the program has told Triton to keep it
    do_bench: str = ""  # its identity, unless it is Triton's own


class _State(ThreadState):
    # While kcache serves a compile: what it has written, and what replaces the back end's stages.
    written: Written | None = None
    replace_stages: Callable[..., None] | None = None
    tuning: Tuning | None = None
    # Set while tuner.py compiles ahead: takes over `triton.compile`, and is given a `Compile`.
    divert: Callable[[Any], Any] | None = None
    is_own_library = False  # a shared library is being built from nothing but what its key covers
    is_ahead = False  # that library is a launcher, and no launch needs it yet
    launcher_lock = ExitStack()


state = _State()


def knobs() -> Any:
    return sys.modules["triton.knobs"]


def has_stock_manager() -> bool:
    """Return False, and stand aside, if the user has chosen a cache manager."""
    chosen = knobs().cache.manager_class
    if chosen in (None, sys.modules["triton.runtime.cache"].FileCacheManager):
        return True
    adapter.stand_aside(f"the program has a cache manager of its own, {chosen.__name__}")
    return False


def driver() -> Any:
    return sys.modules["triton.runtime"].driver.active


def jit_function(tuner: Any) -> Any:
    """Return the `@triton.jit` function below a tuner and any `triton.heuristics`."""
    function = tuner.fn
    while not hasattr(function, "src") and hasattr(function, "fn"):
        function = function.fn
    return function
