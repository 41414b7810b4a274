"""What the adapters share: their way to the store, and how they stand aside or fail safely."""

import atexit
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kcache.clients import patching
from kcache.ipc import run_state
from kcache.model.client_table import FRAMEWORKS
from kcache.util import logs
from kcache.util.errors import KcacheError

if TYPE_CHECKING:  # imported at the first lookup, since many programs import and never compile
    from kcache.clients.components import Components
    from kcache.clients.frameworks.artifacts import ArtifactCache
    from kcache.model.reasons import Bypass


def components() -> "Components":
    """Return the objects of the `Cache` that is installed, or else make them from the settings."""
    from kcache.clients.components import Components, installed

    if not installed:
        from kcache import settings

        made = Components(settings.load())
        if installed.setdefault("components", made) is made:
            atexit.register(made.leave)
    return installed["components"]


class Adapter:
    """One framework's use of the store. `client` is its name in settings and statistics."""

    # True inside PyTorch's `fresh_cache`, with which a program asks for real compiles.
    is_fresh_cache = False

    def __init__(self, client: str) -> None:
        self.client = client
        self.version = ""  # of the framework; empty until `install` has been called
        self.is_serving = False
        self._warnings = logs.Warnings()
        logs.set_up("error" if os.environ.get("KCACHE_LOG") == "error" else None)

    @property
    def cache(self) -> "ArtifactCache":
        from kcache.clients.frameworks.artifacts import ArtifactCache

        return ArtifactCache(components())

    @property
    def has_a_shipped_folder(self) -> bool:
        """Whether `kcache run` is recording the framework's own folder, or has restored it."""
        return self.client in run_state.paths_in(run_state.FOLDERS)

    def install(self, version: str, patch: Callable[[], None]) -> None:
        """Call `patch`, which wraps some of the framework's functions.

        If the framework is too old, or lacks what `patch` needs, stand aside. All of the adapter's
        wrappers then only pass their calls on.
        """
        framework = FRAMEWORKS[self.client]
        if not self.version:
            self.version, self.is_serving = str(version), not framework.is_too_old(version)
            if self.is_serving:
                run_state.set_flag(run_state.USED_KCACHE)
            else:
                self.stand_aside(f"kcache needs {framework.title} {framework.oldest} or later")
        try:
            if self.is_serving:
                patch()
        except Exception as error:
            self.is_serving = False
            self.stand_aside(f"{framework.title} {version} is not as kcache expects: {error}")

    def wrap(self, owner: Any, name: str, *needed: str) -> Callable[[Callable[..., Any]], None]:
        """Like `patching.wrap`, but raise unless the function has the `needed` parameters."""
        require(owner, name, *needed)

        def install(wrapper: Callable[..., Any]) -> None:
            @patching.wrap(owner, name)
            def if_serving(original: Any, /, *args: Any, **kwargs: Any) -> Any:
                if self.is_serving:
                    return wrapper(original, *args, **kwargs)
                return original(*args, **kwargs)

        return install

    def stand_aside(self, why: str) -> None:
        """Say once that the framework is left to its own cache, unless a release ships that."""
        if self.has_a_shipped_folder:
            return
        if self._warnings.once(f"{self.client} is not covered: {why}", "uncovered"):
            run_state.add_event(
                "uncovered", pid=os.getpid(), client=self.client, why=why, by_choice=False
            )

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """End the block with one warning if kcache fails in it, so that the framework goes on."""
        try:
            yield
        except Exception as error:
            logs.log.debug("%s's adapter failed", self.client, exc_info=True)
            self.stand_aside(
                str(error) if isinstance(error, KcacheError) else f"kcache failed: {error!r}"
            )

    def bypassed(self, name: str, why: "str | Bypass", compiles: bool = True) -> None:
        """Count and log work that is left to the framework. If it `compiles`, an audit fails."""
        from kcache.model.reasons import Bypass, BypassReason

        bypass = Bypass(BypassReason.FRAMEWORK, why) if isinstance(why, str) else why
        with self.shielded():
            reporter = components().reporter
            logs.log.info("%s: left to %s: %s", name, self.client, bypass.detail or bypass.reason)
            reporter.bypassed(self.client, bypass)
            if compiles:
                reporter.compiled_by_client(self.client, name, bypass)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Tell `kcache run` that a ptxas which this process starts meanwhile is counted already."""
        run_state.add_event("compiling", pid=os.getpid(), change=1)
        try:
            yield
        finally:
            run_state.add_event("compiling", pid=os.getpid(), change=-1)


def require(owner: Any, name: str, *needed: str) -> None:
    """Raise KcacheError unless `owner` has the function `name`, with the `needed` parameters."""
    if not callable(function := getattr(owner, name, None)):
        raise KcacheError(f"it has no function {name}")
    for parameter in needed:
        if parameter not in inspect.signature(function).parameters:
            raise KcacheError(f"its {name} takes no argument {parameter!r}")


def rebind(owner: Any, name: str, *aliases: str) -> None:
    """Give the wrapper of `owner.name` to each module that has imported the original by name."""
    wrapper = getattr(owner, name)
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if inspect.ismodule(module) else {}
        for each in (name, *aliases):
            if names.get(each) is wrapper.kcache_original:
                names[each] = wrapper
