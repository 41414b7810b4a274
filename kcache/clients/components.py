"""Put together the objects that look kernels up and compile them, for one set of settings."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache.cache.lookup import Stores
from kcache.cache.reporter import Reporter
from kcache.cache.resolver import Resolver
from kcache.clients import registry
from kcache.ipc import run_state
from kcache.model.client import Profile
from kcache.settings import Settings
from kcache.util import logs, signals
from kcache.util.cached import cached
from kcache.util.errors import KcacheError

if TYPE_CHECKING:  # imported on demand, since a hit needs none of these
    from kcache.ipc.client import ServiceClient
    from kcache.ipc.messages import SpeculationContext

# Has one item, once `Cache.install` or a framework's first compile has chosen the objects to use.
installed: dict[str, "Components"] = {}


class Components:
    """The objects behind a `Cache`, a command, or one process that the proxy serves."""

    def __init__(self, settings: Settings, on_behalf_of: int = 0) -> None:
        """Create the objects, without starting the service.

        `on_behalf_of` is the id of the process that the service is to count as its client, and not
        outlive if it has no other. 0 means this process.
        """
        logs.set_up(None if settings.origins["log"] == "default" else settings.log)
        warnings = logs.Warnings()
        self.settings = settings
        self.clients = registry.create()
        self.stores = Stores(settings.dir, settings.layers, settings.trusted_keys, warnings)
        # Noted now, so that a later fork shares its parent's service.
        self.launcher = run_state.launcher()
        self._identity = (self.launcher, run_state.started(), on_behalf_of)
        self.reporter = Reporter(self.stores, self.clients, warnings, settings)
        self.resolver = Resolver(
            self.stores, lambda: self.service, self.reporter, settings, self.speculation
        )
        for path in run_state.paths_in(run_state.RECORDING):
            self.reporter.record_into(path)

    @cached
    def service(self) -> "ServiceClient":
        from kcache.ipc.client import ServiceClient

        return ServiceClient(self.settings, self.reporter.warnings, *self._identity)

    def speculation(self) -> "SpeculationContext | None":
        """Return what the service needs to compile this program's likely next kernels early.

        Return None if the `look_ahead` setting is off.
        """
        from kcache.ipc.messages import SpeculationContext

        if not self.settings.look_ahead:
            return None
        known = tuple(each for client in self.clients for each in list(client.profiles.values()))
        likely = {name for profile in known for name, *_ in profile.hints.pch_seeds}
        modules = tuple(sorted(likely & sys.modules.keys()))
        program = self.stores.usage_log.program
        return SpeculationContext(program, known, run_state.paths_in(run_state.WARM), modules)

    def prepare_for_misses(self) -> None:
        """If the stores are empty, have CuPy's NVRTC loaded while the program is still importing.

        Do nothing if no compile is likely (frozen, or with a remote), or with look-ahead off.
        """
        settings = self.settings
        may_compile = not (settings.frozen or settings.lookup_remote)
        if not (may_compile and settings.look_ahead and self.stores.are_empty()):
            return
        # PID 1 adopts the service and may wait for it, although it never compiles.
        if len(os.sched_getaffinity(0)) > 1 and os.getpid() != 1:
            with suppress(KcacheError):  # the first miss will meet it again, and report it
                signals.shielded(self.service.preload_default)

    def current_profile(self, tool: str, library: str = "", /) -> Profile:
        """Return the compiler, options and folders that a client uses for `tool`.

        `library` names a program's own compiler library, or is "" for CuPy's. If one of CuPy's
        compilers was replaced on disk, switch to the new one, unless the drop-in is installed.
        """
        for client in self.clients:
            client.notice_upgrade()
        return self.clients.profile(tool, library)

    def leave(self) -> None:
        """Disconnect from the service, if this process has used it."""
        if "service" in vars(self):
            self.service.leave()

    def close(self) -> None:
        """Disconnect from the service, and add this process's statistics to the store's index."""
        self.leave()
        self.stores.usage_log.flush()
