"""Find the processes of a run that may have compiled without kcache hearing of it.

One that has lost the run's variables or the C library can't report anything, so a `Watcher` looks
for it from outside. A Python that has the C library, but was started with -I, -E or -S, reports the
frameworks that it loads, and never that their adapters were installed.
"""

import os
import re
import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from kcache.ipc import run_state, spawn
from kcache.ipc.run_state import Event
from kcache.run.watched import FRAMEWORK_LIBRARIES, command_of, path_of
from kcache.util import processes, text

_MAPPED = ("/libnvrtc.", "/libnvJitLink.", "/libnvvm.", "/nvcc\n", "/ptxas\n", *FRAMEWORK_LIBRARIES)
_LOST_ITS_VARIABLES = "it has lost the variables of `kcache run`"
_IGNORES_PYTHONPATH = "its Python ignores PYTHONPATH, as with -I, -E or -S"
_SHORTEST_PAUSE_SECONDS = 0.005
_PAUSE_FACTOR = 30  # the pause after a look, over the time that it took


class Unheard(NamedTuple):
    """A process that kcache could not hear."""

    command: tuple[str, ...]
    why: str

    @property
    def names(self) -> list[str]:
        """The names that `--allow` knows it by: those of its program, and of any script."""
        scripts = [word for word in self.command if word.endswith(".py")]
        return [os.path.basename(word) for word in (*self.command[:1], *scripts[:1])] or ["?"]

    def __str__(self) -> str:
        shown = re.sub(r"\s+", " ", shlex.join(self.command))
        return f"`{text.printable(shown[:200])}` was not heard, since {self.why}"


def in_events(events: Sequence[Event]) -> Iterator[Unheard]:
    """Yield the processes that have loaded a framework with no import hook in place."""
    heard = {event["pid"] for event in events if event["kind"] == "heard"}
    for event in events:
        if event["kind"] == "unheard":
            yield Unheard(tuple(event["command"]), _LOST_ITS_VARIABLES)
        elif event["kind"] == "loaded" and event["pid"] not in heard:
            path, command = path_of(event), command_of(event)
            if any(part in path for part in FRAMEWORK_LIBRARIES):
                yield Unheard(tuple(command), _IGNORES_PYTHONPATH)


class Watcher:
    """Looks at this process's descendants, on a thread, for as long as this process lives.

    Create it before the command starts.
    """

    def __init__(self) -> None:
        processes.adopt_orphans()  # or a daemon would stop being a descendant
        self.events: list[Event] = []
        self._known = _process_ids()  # whether they are descendants or not
        self._descendants = {os.getpid()}
        self._suspects: set[int] = set()  # the descendants that have not been found out

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            started = time.thread_time()
            self._find_descendants()
            for pid in list(self._suspects):
                with suppress(OSError):  # it has ended, or this user may not look into it
                    self._look_at(pid)
            spent = time.thread_time() - started
            time.sleep(max(_SHORTEST_PAUSE_SECONDS, _PAUSE_FACTOR * spent))

    def _find_descendants(self) -> None:
        running = _process_ids()
        parents = {pid: processes.parent_of(pid) for pid in running - self._known}
        self._known = running
        self._descendants &= running
        while children := {pid for pid in parents if parents[pid] in self._descendants}:
            others = {pid for pid in children if not _is_kcaches(pid)}
            self._descendants |= others
            self._suspects |= others
            parents = {pid: parent for pid, parent in parents.items() if pid not in children}
        self._suspects &= running

    def _look_at(self, pid: int) -> None:
        # In the middle of an exec, a process shows neither a command line nor its variables.
        if not (command_line := _read(pid, "cmdline")):
            return
        variables = _read(pid, "environ")
        has_log = f"{run_state.FLAGS}=" in variables
        if has_log and re.search("(^|\0)LD_PRELOAD=[^\0]*/(hook|command_tracer).so", variables):
            return
        if _is_kcaches(pid):  # which it has become since it was found
            self._descendants.remove(pid)
            self._suspects.remove(pid)
            return
        # A process that sets its title pads over its variables, and still has them elsewhere.
        is_padded = "\0\0" in variables or (variables and "=" not in variables)
        mapped = _read(pid, "maps")
        if "/hook.so" in mapped and (has_log or is_padded):
            return
        again = _read(pid, "cmdline"), _read(pid, "environ")
        is_same_program = again == (command_line, variables)
        if is_same_program and any(part in mapped for part in _MAPPED):
            self._suspects.remove(pid)
            self.events.append({"kind": "unheard", "command": command_line.split("\0")[:-1]})


def _is_kcaches(pid: int) -> bool:
    """Return whether this is one of kcache's background processes, whose compiles are counted."""
    with suppress(OSError):
        return spawn.SCRIPT in _read(pid, "cmdline")
    return False


def _process_ids() -> set[int]:
    with suppress(OSError):
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()}
    return set()


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
