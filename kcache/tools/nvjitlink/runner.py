"""Link one job with a loaded nvJitLink. Runs in a worker."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kcache.model import targets
from kcache.model.entry import SOURCE
from kcache.model.request import Compiler, Job
from kcache.support import text
from kcache.support.errors import CompilerReplacedError, InternalError, NoCompilerError
from kcache.tools import library_identity, tool
from kcache.tools.includes import NOWHERE, Replay
from kcache.tools.nvjitlink import inputs
from kcache.tools.portable_lookups import Record
from kcache.tools.tool import Features, Product, Terms
from kcache.tools.trace import Trace

_NUMBERS = {kind: number for number, kind in inputs.KINDS.items()}
# The logs come first, since a getter that fails may add to them.
_GETTERS = {
    "info log": "InfoLog",
    "error log": "ErrorLog",
    "cubin": "LinkedCubin",
    "ptx": "LinkedPtx",
}
_MISHAP = re.compile(r"(?i)out of memory|memory allocation fail|bad_alloc|thread ?pool")


class _Failed(Exception):
    """A call gave a status other than success."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"nvJitLink{function} failed with status {status}")
        self.status = status


class LinkRunner:
    """It is given each file as data, so that what is linked is what is hashed."""

    features = Features([], tracks_includes=True, has_pch=False)

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        os.environ["TMPDIR"] = scratch
        try:
            self._library = ctypes.CDLL(compiler.path)
        except OSError as error:
            raise NoCompilerError(f"can't load {compiler.path}: {error}") from None
        if tool.named(compiler.tool).identify(compiler.path) != compiler:
            raise CompilerReplacedError(compiler.path)
        # Every release has the names of the first in its series, and old ones have no others.
        self._series = library_identity.release(compiler.identity)[:1]

    def _call(self, name: str, *arguments: Any) -> None:
        function = getattr(self._library, f"nvJitLink{name}", None)
        function = function or self._library[f"__nvJitLink{name}_{self._series[0]}_0"]
        if status := function(*arguments):
            raise _Failed(name, status)

    def run(self, job: Job, terms: Terms) -> Product:
        request, handle = job.request, ctypes.c_void_p()
        trace = Trace(job.site, terms.stand_ins)
        given = list(_contents(job, replay := Replay(job.site, trace.snapshot), trace))
        words = [*map(text.encode, request.options), f"-arch={request.arch}".encode()]
        if request.emit == "ptx":
            words[-1] = words[-1].replace(b"compute_", b"sm_")
        outputs, failure = {}, ""
        try:
            array = (ctypes.c_char_p * len(words))(*words)
            self._call("Create", ctypes.byref(handle), len(words), array)
            for kind, data, name in given:
                self._call("AddData", handle, kind, data, ctypes.c_size_t(len(data)), name)
            if request.emit == targets.ADDED:
                outputs[request.emit] = b"yes"
            else:
                self._call("Complete", handle)
                self._output(handle, request.emit)
        except _Failed as error:
            failure = str(error)
        for kind_of_output in _GETTERS if handle and not outputs else ():
            try:
                outputs[kind_of_output] = self._output(handle, kind_of_output)
            except _Failed as error:
                outputs[f"{kind_of_output} status"] = bytes([error.status])
        with suppress(_Failed):
            self._call("Destroy", ctypes.byref(handle))
        log = text.decode(outputs.get("error log", b"") + outputs.get("info log", b"")).replace(
            "\0", ""
        )
        if failure and _MISHAP.search(log):
            raise InternalError(f"{job.name} failed to link", log)
        record = Record(trace, request, replay)
        for each in inputs.read(request.source):
            if each.is_file and each.name:
                record.ask("search", SOURCE, each.name)
        record.follow()
        return Product({} if failure else outputs, *record.finish(), log=log or failure)

    def _output(self, handle: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{_GETTERS[kind]}Size", handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)  # a log's size may lack its NUL
        self._call(f"Get{_GETTERS[kind]}", handle, buffer)
        return buffer.raw[:-1]


def _contents(job: Job, replay: Replay, trace: Trace) -> Iterator[tuple[int, bytes, bytes | None]]:
    binaries = dict(job.request.binaries)
    for number, (kind, name, is_file) in enumerate(inputs.read(job.request.source)):
        data = binaries.get(str(number), b"")
        if is_file:
            path = replay.find("search", NOWHERE, name or "").path
            trace.read.add(path)
            if not (file := trace.files.get(path)) or trace.problem():
                raise InternalError(f"{job.name} failed to link", f"can't read {name}")
            data = file.raw
        yield (
            _NUMBERS[kind],
            data + b"\0" * (kind == "ptx"),
            None if name is None else text.encode(name),
        )
