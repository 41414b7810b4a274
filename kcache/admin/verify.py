"""For `verify`: check the store's integrity, and on request recompile or load each entry."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache

from kcache import tools
from kcache.admin import queries
from kcache.admin.inspection import compiler_name, unknown_tool
from kcache.cache.lookup import Stores
from kcache.ipc.client import ServiceClient
from kcache.ipc.connection import Cancel
from kcache.model.client import Profile, Registry
from kcache.model.entry import Entry
from kcache.model.request import COMMAND, Job, short_name
from kcache.store import integrity, pins
from kcache.store.files import Address
from kcache.store.integrity import Fault, Problem
from kcache.store.old_formats import faults
from kcache.tools import binaries
from kcache.util import errors, text

_MAX_PENDING_REBUILDS = 256  # each pending rebuild holds an open file, and an entry in memory


@dataclass
class Verified:
    """What `verify` did and found."""

    checked: int = 0
    rebuilt: int = 0
    loaded: int = 0
    problems: list[Problem] = field(default_factory=list)
    unchecked: Counter[str] = field(default_factory=Counter)  # skipped rebuilds and loads, by why
    short_pins: dict[str, int] = field(default_factory=dict)  # how many entries each pin lacks

    @property
    def repaired(self) -> int:
        return sum(problem.repaired for problem in self.problems)


class Verifier:
    """Checks the store once, and with `repair` removes or mends what it can.

    Layers are not checked, since they are read-only.
    """

    def __init__(
        self, stores: Stores, service: ServiceClient, clients: Registry, repair: bool
    ) -> None:
        self._service = service
        self._stores = stores
        self._profile = cache(clients.profile_if_installed)
        self._repair = repair
        self._result = Verified()
        self._cancel = Cancel()
        self._rebuilds: list[tuple[Entry, Future[Entry]]] = []

    def run(self, rebuild: bool, load: Callable[[Entry], None] | None) -> Verified:
        """Check the store's entry files, index and pins, and return what was found.

        A verifier that was made with `repair` also removes or mends what is faulty.

        With `rebuild`, also compile each intact entry again and compare the code. `load`, if given,
        is called with each intact entry, and should load it on a GPU or raise.
        """
        result = self._result
        threads = ThreadPoolExecutor(64)  # the service limits how many compiles run at once

        def visit(entry: Entry) -> None:
            result.checked += 1
            if not entry.tool and (rebuild or load):
                result.unchecked["only checksummed: kcache can't rebuild or load artifacts"] += 1
                return
            if load:
                self._try_load(entry, load)
            if rebuild and entry.tool not in tools.TOOLS:
                result.unchecked[f"not rebuilt: {unknown_tool(entry)}"] += 1
            elif rebuild and (profile := self._profile(entry.tool, entry.built.context.library)):
                self._rebuilds.append((entry, threads.submit(self._rebuild, entry, profile)))
                self._collect(leave=_MAX_PENDING_REBUILDS)
            elif rebuild:
                result.unchecked[f"not rebuilt: there is no {compiler_name(entry)} here"] += 1

        try:
            for problem in integrity.check(self._stores.own, self._repair, visit):
                if problem.fault in (Fault.DAMAGED_ENTRY, Fault.UNREADABLE_ENTRY):
                    result.checked += 1  # `visit` is not called for such an entry
                result.problems.append(problem)
            self._collect(leave=0)
        finally:
            self._cancel.set()
            threads.shutdown(cancel_futures=True)
        if pinned := pins.read_all(self._stores.own):
            stored = {row.key for row in queries.rows(self._stores, None, (), "name")}
            lacking = {name: len(pin.keys - stored) for name, pin in pinned.items()}
            result.short_pins = {name: count for name, count in lacking.items() if count}
        return result

    def _rebuild(self, entry: Entry, profile: Profile) -> Entry:
        """Compile an entry again from its stored source and user headers, and return the new entry.

        The compile uses this machine's toolkit headers and no PCH, and is not stored. Raise
        `CannotCheck` if the two entries can't be compared, as when the compiler differs.
        """
        if entry.compiler != profile.compiler.identity:
            raise errors.CannotCheck(f"built by {short_name(entry.compiler)}, another compiler")
        if entry.tool == COMMAND:
            raise errors.CannotCheck("a command's output differs from one compile to the next")
        request, includes, copies = entry.inputs
        job = Job(request, profile.moved_here(entry.built.context), entry.name, profile.compiler)
        job = job._replace(clock=entry.clock)
        if faults.fault(entry, job):
            raise errors.CannotCheck("an earlier kcache may have got it wrong, so it is never used")
        job = faults.as_compiled(entry, job)
        with tempfile.TemporaryDirectory(prefix="kcache-verify-") as folder:
            substitutes = {}
            for number, copy in copies.items():
                substitutes[copy.path] = f"{folder}/{includes.headers[number].same_file:d}"
                with open(substitutes[copy.path], "wb") as file:
                    file.write(text.encode(copy.text))
                # gcc treats files with the same content and mtime as one file, so vary the mtime.
                os.utime(substitutes[copy.path], (0, includes.headers[number].same_file))
            replay = self._stores.checker.replay(job.compiler, job.context, substitutes)
            if any(replay.mismatches(includes)):
                raise errors.CannotCheck("the toolkit's headers here differ")
            again = self._service.compile_only(job, substitutes, self._cancel)
        if again.failed == entry.failed and not binaries.same_code(again.binary, entry.binary):
            if entry.emit == "ltoir":
                raise errors.CannotCheck("LTO IR differs from one compile to the next")
            moved = set(entry.built.context.toolkit) - set(job.context.toolkit)
            if any(binaries.holds_text(entry.binary, folder) for folder in moved):
                raise errors.CannotCheck("it holds paths of the toolkit, which is elsewhere here")
        return again

    def _collect(self, leave: int) -> None:
        """Wait for the oldest rebuilds and record their results, until at most `leave` are pending.

        With `repair`, an entry whose rebuild gives other code is replaced by the rebuild.
        """
        while len(self._rebuilds) > leave:
            entry, future = self._rebuilds.pop(0)
            try:
                again = future.result()
            except (errors.CannotCheck, errors.Uncacheable) as reason:
                self._result.unchecked[f"not rebuilt: {reason}"] += 1
            except errors.CompileError as error:
                self._add_problem(entry, f"does not compile again: {error}")
            else:
                self._result.rebuilt += 1
                if again.failed and not entry.failed:
                    self._add_problem(entry, f"does not compile again:\n{again.log}")
                elif not binaries.same_code(again.binary, entry.binary):
                    repaired = self._repair and self._replace(entry, again)
                    self._add_problem(entry, "compiling it again gives other code", repaired)

    def _try_load(self, entry: Entry, load: Callable[[Entry], None]) -> None:
        try:
            load(entry)
            self._result.loaded += 1
        except errors.CannotCheck as reason:
            self._result.unchecked[f"not loaded: {reason}"] += 1
        except (errors.LoadError, errors.KernelNotFoundError) as error:
            # A repair keeps the entry, since this machine's driver may be at fault instead.
            self._add_problem(entry, str(error))

    def _replace(self, entry: Entry, again: Entry) -> bool:
        """Remove a wrong entry, then store its rebuild `again`. Return whether both succeeded."""
        return self._stores.own.remove(Address.of(entry)) and not self._stores.publish(again)

    def _add_problem(self, entry: Entry, problem: str, repaired: bool = False) -> None:
        found = Problem(Fault.WRONG_ENTRY, entry.key, entry.name, problem, repaired)
        self._result.problems.append(found)
