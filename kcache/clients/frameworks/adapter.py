"""What the adapters share: their way to the store, and how they stand aside or fail safely."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kcache.ipc import run_state
from kcache.util import logs
from kcache.util.errors import KcacheError

if TYPE_CHECKING:  # imported at the first lookup, since many programs import and never compile
    from kcache.cache.artifacts import ArtifactCache
    from kcache.clients.components import Components

_components: dict[str, "Components"] = {}  # one for the process, made on first use


def components() -> "Components":
    if not _components:
        import atexit

        from kcache import settings
        from kcache.clients.components import Components

        made = Components(settings.load())
        if _components.setdefault("default", made) is made:
            atexit.register(made.leave)
    return _components["default"]


class Adapter:
    """One framework's use of the store. `client` is its name in settings and statistics."""

    def __init__(self, client: str) -> None:
        self.client = client
        self.version = ""  # of the framework; empty until `accepts` has been called
        self._warnings = logs.Warnings()
        logs.set_up("error" if os.environ.get("KCACHE_LOG") == "error" else None)

    @property
    def cache(self) -> "ArtifactCache":
        return components().artifacts

    def accepts(self, version: str, oldest: str, newest: str) -> bool:
        """Note the framework's version, and return whether it is from `oldest` to `newest`.

        If so, tell `kcache run` that kcache is in use. If not, warn that it is not covered.
        """
        is_first, self.version = not self.version, str(version)
        if not _minor(oldest) <= _minor(self.version) <= _minor(newest):
            self.stand_aside(f"this kcache serves its releases {oldest} to {newest}, not {version}")
            return False
        if is_first:
            run_state.set_flag(run_state.USED_KCACHE)
        return True

    def stand_aside(self, why: str) -> None:
        """Say once that the framework is left to its own cache, and tell `kcache run`."""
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

    def bypassed(self, name: str, why: str, compiles: bool = True) -> None:
        """Count work that the framework's cache does not keep. If it `compiles`, an audit fails."""
        from kcache.model.reasons import Bypass, BypassReason

        with self.shielded():
            reporter, bypass = components().reporter, Bypass(BypassReason.FRAMEWORK, why)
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


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
