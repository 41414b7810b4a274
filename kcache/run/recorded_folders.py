"""`run --folder`: give the command empty folders, and store what it writes to them."""

import os
import shlex
import shutil
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import permutations

from kcache.clients.components import Components
from kcache.folders import aside, libraries, packing, places
from kcache.folders.libraries import LIBRARIES
from kcache.model.request import HOST, hashed
from kcache.run.checks import Checks
from kcache.util.driver import Gpu
from kcache.util.errors import KcacheError, UsageError, described


class RecordedFolders:
    """The folders that a run records. When `at_end` closes, the user's own files come back."""

    def __init__(self, components: Components, checks: Checks, at_end: ExitStack) -> None:
        """Check the folders' names, and change nothing yet. Raise UsageError for a wrong one."""
        self._components, self._at_end = components, at_end
        self._real_paths: dict[str, str] = {}  # where each led when the command started
        self.paths = {
            name: f"{places.root()}/{name}-{os.urandom(8).hex()}"
            if name in LIBRARIES
            else places.of_path(name, components.settings, checks.record, checks.report)
            for name in map(libraries.name_of, checks.folders)
        }
        if any(places.holds(*pair) for pair in permutations(self.paths.values(), 2)):
            raise UsageError("one --folder is inside another")

    def empty(self) -> None:
        """Make each folder empty, or raise KcacheError."""
        if self.paths:  # until the command gets them, since one would leave the user's files aside
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for name, path in self.paths.items():
            try:
                with places.turn():
                    if not self._at_end.enter_context(closing(places.Use(path))).is_alone:
                        raise KcacheError("another run is using it")
                if name in LIBRARIES:
                    self._at_end.callback(shutil.rmtree, path, ignore_errors=True)
                else:
                    self._at_end.enter_context(aside.emptied(path))
            except (KcacheError, OSError) as error:
                raise KcacheError(f"can't record the folder {name}: {described(error)}") from None
            self._real_paths[name] = os.path.realpath(path)

    def store(self, name: str, command: Sequence[str], gpu: Gpu, has_data: bool) -> bool:
        """Store and record a folder. Return False if it has no file, and raise on a failure."""
        details = {"GPU": gpu.name, "command": hashed(shlex.join(command))}
        arch = f"sm_{gpu.capability}" if gpu.capability else HOST
        job = packing.job(name, arch, libraries.identity(name), details)
        if not (entry := packing.pack(self.paths[name], self._real_paths[name], job, has_data)):
            return False
        if problem := self._components.stores.publish(entry):
            raise KcacheError(problem)
        self._components.reporter.client_started()
        self._components.reporter.made(job, entry)
        return True
