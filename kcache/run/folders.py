"""Restore and record libraries' cache folders around a command."""

from collections.abc import Sequence
from contextlib import ExitStack

from kcache.clients.components import Components
from kcache.folders import libraries
from kcache.folders.libraries import LIBRARIES
from kcache.ipc import run_state
from kcache.model.client_table import FRAMEWORKS
from kcache.run.checks import Checks
from kcache.run.recorded_folders import RecordedFolders
from kcache.run.restored_folders import RestoredFolders
from kcache.settings import Settings
from kcache.util import driver
from kcache.util.errors import KcacheError, described
from kcache.util.logs import log

_NO_GPU = driver.Gpu("none", 0)


class Folders:
    """The folders of one run, which it holds until `at_end` closes. False if there are none."""

    def __init__(self, settings: Settings, checks: Checks, at_end: ExitStack) -> None:
        """Restore the pin's folders, and empty those to record. Raise KcacheError on a failure."""
        self._components = Components(settings)
        self._recorded = RecordedFolders(self._components, checks, at_end)
        self._restored = RestoredFolders(self._components, checks, at_end)
        pinned = {} if checks.pin is None else self._restored.find(checks.pin)
        has_any = bool(pinned or self._recorded.paths)
        self._gpu = (driver.first_gpu_by_a_child() if has_any else None) or _NO_GPU
        for name in sorted(pinned.keys() - self._recorded.paths.keys()):
            self._restored.restore(name, pinned[name], self._gpu.name)
        self._recorded.empty()
        self._paths = self._restored.paths | self._recorded.paths

    def __bool__(self) -> bool:
        return bool(self._paths)

    def variables(self) -> dict[str, str]:
        """Return the variables that lead the command's libraries to their folders."""
        found: dict[str, str] = {}
        named = list(run_state.paths_in(run_state.FOLDERS))
        for name in sorted(self._paths.keys() & LIBRARIES.keys()):
            found |= libraries.variables(name, self._paths[name])
            named += [name, *LIBRARIES[name].holds]
        return found | {run_state.FOLDERS: "\n".join(named)}

    def finish(
        self, command: Sequence[str], events: Sequence[run_state.Event], has_succeeded: bool
    ) -> tuple[list[str], list[str]]:
        """Report the restored folders and store the recorded. Return the failures and warnings."""
        for recording in run_state.paths_in(run_state.RECORDING):
            self._components.reporter.record_into(recording)
        for name in self._paths.keys() & LIBRARIES.keys():
            run_state.add_event("shipped", folder=name)
        failures, warnings = [], self._restored.report()
        with_data = {event["client"] for event in events if event["kind"] == "data"}
        for name in self._recorded.paths:
            # A path may be any framework's folder.
            inside = {name, *LIBRARIES[name].holds} if name in LIBRARIES else FRAMEWORKS.keys()
            has_data = not with_data.isdisjoint(inside)
            try:
                if not has_succeeded:
                    log.warning("the folder %s is not recorded, since the command failed", name)
                elif not self._recorded.store(name, command, self._gpu, has_data):
                    warnings.append(f"the program wrote nothing to the folder {name}")
            except (KcacheError, OSError) as error:
                failures.append(f"the folder {name} is not recorded: {described(error)}")
        return failures, warnings
