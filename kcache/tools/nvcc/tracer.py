"""Run nvcc, and serve the file accesses that native/gcc_tracer forwards from its preprocessor.

`-MD` would name neither the places where nothing was found, nor what `__has_include` asked for.
The user's headers are served from snapshots, so that what is compiled is what is hashed.
"""

import os
import re
import select
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from kcache.model.request import NO_FOLDER
from kcache.tools.includes.headers import HeaderFile
from kcache.tools.includes.trace import Trace
from kcache.tools.nvcc.options import SOURCE_NAME
from kcache.tools.variables import LOG
from kcache.util import libraries, processes, text

# The tags of gcc_tracer's notes, and of the answers. They match native/gcc_tracer/tracer.c.
_PROGRAM, _SOURCE, _FOLDER, _OPEN, _END, _READ, _FOUND, _NOT_FOUND = "psfoer+-"
_AS_IT_IS, _NOT_THERE, _INSTEAD = b"=", b"!", b">"


class GccTracer:
    """Traces the nvcc runs of one job, which has `folder` to itself."""

    def __init__(self, trace: Trace, folder: str, system_folders: Mapping[str, str]) -> None:
        """`system_folders` maps each spelling of a system folder to its real path."""
        self.trace = trace
        # Plays the part of SENTINEL_FOLDER, since gcc refuses a folder below /dev/null.
        self.sentinel = f"{folder}/sentinel"
        self.programs: set[str] = set()
        self.system: dict[str, None] = {}  # the paths tried in system folders, in order
        self.unsearched: set[str] = set()  # the headers that were found, but by no search
        self.relative: set[str] = set()  # the paths that start at the working directory
        self.variables_log = f"{folder}/variables"
        self.passes = 0  # of the preprocessor over the source
        self.unfinished = 0  # passes that ended without sending all of their notes
        self._folder = folder
        self._system_folders = system_folders
        own = [trace.context.origin.rpartition("/")[0], *trace.context.search]
        roots = sorted({*own, *system_folders, self.sentinel}, key=len, reverse=True)
        # Matches the longest of these folders that a path is in, or else the empty string.
        self._root = re.compile(f"(?:{'|'.join(map(re.escape, roots))})(?=/)|")
        fixed = {f"{each}/" for each in (self.sentinel, *system_folders)}
        fixed.update(trace.context.toolkit_prefixes)
        users = {f"{own[0]}/"} | ({f"{each}/" for each in own} - fixed)
        # gcc_tracer does not wait for an answer about these, which hold no folder of the user's.
        self._fixed = [f for f in fixed if not any(user.startswith(f) for user in users)]
        self._chain: set[str] = set()  # the paths that the current search may try next
        self._copies: dict[str, bytes] = {}
        self._is_searching = False
        with open(self.variables_log, "w"):
            pass

    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> tuple[int, str]:
        """Run a command under the tracer. Return its exit status and all that it printed."""
        name = f"kcache-tracer-{os.urandom(16).hex()}"
        with ExitStack() as closing:
            listener = closing.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(f"\0{name}")
            listener.listen()
            preloaded = " ".join(map(libraries.for_preloading, ("gcc_tracer", "getenv_tracer")))
            ours = {"LD_PRELOAD": preloaded, "KCACHE_TRACER": name, "TMPDIR": self._folder}
            ours[LOG] = self.variables_log
            fixed = (folder for folder in self._fixed if "\n" not in folder)
            ours["KCACHE_TRACER_FIXED"] = "".join(f"{folder}\n" for folder in fixed)
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env={**variables, **ours, "KCACHE_TRACER_SOURCE": SOURCE_NAME},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            closing.enter_context(process)
            assert process.stdout
            printed = self._serve(listener, process.stdout.fileno())
        return process.returncode, printed.decode(errors="replace")

    def _serve(self, listener: socket.socket, output: int) -> bytes:
        """Answer the traced processes until the pipe `output` closes. Return what it carried."""
        printed, channels, waiter = b"", {}, select.poll()
        waiter.register(listener, select.POLLIN)
        waiter.register(output, select.POLLIN)
        try:
            while True:
                for fd, _ in waiter.poll():
                    if fd == output:
                        if not (more := os.read(output, 1 << 16)):
                            return printed
                        printed += more
                    elif fd == listener.fileno():
                        channel, _ = listener.accept()
                        if not processes.is_own_user(channel):
                            channel.close()
                        else:
                            channels[channel.fileno()] = channel
                            waiter.register(channel, select.POLLIN)
                    elif message := channels[fd].recv(1 << 16):
                        for note in os.fsdecode(message[:-1]).split("\0"):
                            answer = self._answer(note[0], note[1:])
                        channels[fd].send(answer)
                    else:
                        waiter.unregister(fd)
                        channels.pop(fd).close()
        finally:
            for channel in channels.values():
                channel.close()

    def _answer(self, tag: str, path: str) -> bytes:
        if tag in (_OPEN, _FOUND, _NOT_FOUND):
            return self._open(path, may_exist=tag != _NOT_FOUND)
        if tag == _PROGRAM:
            self.programs.add(path)
        elif tag == _SOURCE:
            self._is_searching = False
            self.passes, self.unfinished = self.passes + 1, self.unfinished + 1
            return _INSTEAD + os.fsencode(self.trace.context.origin)
        elif tag == _END:
            self.unfinished -= 1
        elif tag == _FOLDER and not self._is_searching:
            os.mkdir(empty := f"{self._folder}/empty-{os.urandom(8).hex()}")
            return _INSTEAD + os.fsencode(empty)
        elif tag == _READ and (path := self._located(path)) in self.trace.files:
            self.trace.read.add(path)
        return _AS_IT_IS

    def _located(self, path: str) -> str:
        return path if path.startswith("/") else self.trace.in_cwd(path.removeprefix("./"))

    def _open(self, name: str, may_exist: bool) -> bytes:
        """Record that gcc opens `name`. Return the answer: open it, fail, or open another file.

        `may_exist` is False if gcc has already tried the path and found nothing.
        """
        trace, path, self._is_searching = self.trace, self._located(name), True
        if name == trace.context.origin:
            return _INSTEAD + os.fsencode(f"{self._folder}/{SOURCE_NAME}")
        if not name.startswith("/"):
            self.relative.add(name.removeprefix("./"))
        root = match[0] if (match := self._root.match(path)) else ""
        if root == self.sentinel:
            trace.searched.add(spelling := path[len(root) + 1 :])
            self._chain = {f"{folder}/{spelling}" for folder in trace.context.search}
            return _NOT_THERE
        if root in self._system_folders:
            self.system[self._system_folders[root] + path[len(root) :]] = None
            if may_exist and os.path.isfile(path):
                self._chain = set()
            return _AS_IT_IS
        if not path.startswith(NO_FOLDER):
            trace.probed.add(path)
        if not may_exist:
            trace.files.setdefault(path, None)
        if not (file := trace.snapshot(path)):
            return _NOT_THERE
        trace.located(os.fsencode(path))  # called to detect a per-process path such as /dev/stdin
        if path not in self._chain:
            self.unsearched.add(path)
        self._chain = set()
        if path.startswith(trace.context.toolkit_prefixes):
            trace.read.add(path)
            return _AS_IT_IS
        return _INSTEAD + self._copy(path, file)

    def _copy(self, path: str, file: HeaderFile) -> bytes:
        """Write a header's snapshot to the job's folder, once, and return the copy's path."""
        if path not in self._copies:
            self._copies[path] = os.fsencode(f"{self._folder}/header-{len(self._copies)}")
            with open(self._copies[path], "wb") as copy:
                copy.write(file.content if b"\0" in file.raw else file.raw)  # gcc knows no UTF-16
            os.utime(self._copies[path], (0, file.modified))  # `#pragma once` compares mtimes
        return self._copies[path]


def write_source(folder: str, source: str) -> None:
    with open(f"{folder}/{SOURCE_NAME}", "wb") as file:
        file.write(text.encode(source))
