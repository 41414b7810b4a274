"""Load a compiler library, and observe the variables that it reads and the text that it prints."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kcache import tools
from kcache.model.request import Compiler
from kcache.tools import variables
from kcache.util import filesystem, text
from kcache.util.errors import CompilerReplacedError, NoCompilerError

_libc = ctypes.CDLL(None)


class ObservedLibrary:
    """NVRTC or nvJitLink, loaded into a host process that has native/getenv_tracer preloaded."""

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        """Replace this process's whole environment with the compiler's, then load the library.

        Raise NoCompilerError if it does not load, and CompilerReplacedError unless the file is the
        expected build both before and after loading. `scratch` becomes TMPDIR.
        """
        self._log = f"/proc/self/fd/{filesystem.memory_file('variables')}"
        tool = tools.named(compiler.tool)
        own = {**tool.environment, "TMPDIR": scratch, variables.LOG: self._log}
        os.environ.clear()
        os.environ.update(own | variables.as_mapping(compiler.variables))
        before = tool.identify(compiler.path)
        try:
            self.functions = ctypes.CDLL(compiler.path)
        except OSError as error:
            raise NoCompilerError(f"can't load {compiler.path}: {error}") from None
        for found in (before, tool.identify(compiler.path)):
            if variables.with_values(found, compiler.variables).identity != compiler.identity:
                raise CompilerReplacedError(compiler.path)
        self._addresses = _addresses_of(os.path.realpath(compiler.path))

    def unset_variables(self) -> tuple[str, ...]:
        """Return the variables that the library has looked up and found unset, bar harmless ones.

        Those from earlier jobs count too, since the library may remember what it found.
        """
        return variables.logged(self._log, self._addresses)


def _addresses_of(path: str) -> range:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        spans = [line.split()[0] for line in maps if line.endswith(f" {path}\n")]
    bounds = [int(bound, 16) for span in spans for bound in span.split("-")]
    return range(min(bounds), max(bounds))


@contextmanager
def captured(fd: int) -> Iterator[Callable[[], str]]:
    """Redirect `fd`, 1 or 2, into memory. Yield a function that returns the text written so far."""

    def written() -> str:
        _libc.fflush(None)
        return text.decode(os.pread(file, os.fstat(file).st_size, 0))

    original, file = os.dup(fd), filesystem.memory_file("output")
    os.dup2(file, fd)
    try:
        yield written
    finally:
        _libc.fflush(None)
        os.dup2(original, fd)
        os.close(original)
        os.close(file)
