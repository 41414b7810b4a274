"""Test whether a build of NVRTC can use a PCH that another process built.

NVRTC does not document that. So the first process to keep a PCH also leaves a small one as a probe.
The next process compiles with the probe, compares the result with a plain compile, and leaves a
`.passed` or `.failed` file.
"""

import os
import signal
from contextlib import suppress

from kcache.model.request import IncludeContext, Request
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc.self_test import SHIPPED
from kcache.tools.nvrtc.traced import CompileResult, TracedNvrtc
from kcache.tools.pch_folder import PchFolder
from kcache.util.locks import locked

_SECONDS = 8  # of CPU time, for a test that takes a tenth of a second
_HEADER = "/check/src/kept.h"
_PREFIX = f'#include "{_HEADER}"\n'
_SOURCE = _PREFIX + "__global__ void k(float* x) { *x = Sum<3>::of(x) * SCALE + twice(x[4]); }"


class PchSelfTest:
    """The self-test for one build of NVRTC. `name` identifies that build in file names.

    Until it has passed, a PCH is used only by workers of the host process that built it.
    """

    def __init__(self, traced: TracedNvrtc, name: str, scratch: str) -> None:
        self._traced = traced
        self._name = name
        self._lock = f"{scratch}/trust.lock"
        self._own_probe = f"{scratch}/made-the-probe"

    def has_failed(self, pch_folder: PchFolder) -> bool:
        return self._has(pch_folder, "failed")

    def leave_probe(self, pch_folder: PchFolder) -> None:
        """Build a probe for a later process, unless there is one or the test has passed."""
        with locked(self._lock, 0) as held:
            if held and not (self._has(pch_folder, "passed") or self._has(pch_folder, "probe")):
                with pch_folder.new_file() as (fd, path), open(self._own_probe, "w"):
                    if self._compile(_PREFIX, create=fd).binary:
                        os.replace(path, self._path(pch_folder, "probe"))

    def has_passed(self, pch_folder: PchFolder) -> bool:
        """Return whether the test has passed, running it first if another process left a probe."""
        if not self._has(pch_folder, "passed") and not os.path.exists(self._own_probe):
            with locked(self._lock, 2 * _SECONDS), suppress(OSError):
                if (probe := pch_folder.open(f"{self._name}.probe")) is not None:
                    verdict = self._verdict(probe)
                    with pch_folder.new_file() as (_, path):
                        os.replace(path, self._path(pch_folder, verdict))
                    os.unlink(self._path(pch_folder, "probe"))
        return self._has(pch_folder, "passed")

    def _verdict(self, probe: int) -> str:
        """Return "passed" if a compile with the PCH `probe` matches a plain one, or else "failed".

        Use a fork, since a bad PCH may crash or hang NVRTC. Close the descriptor `probe`. Raise
        InterruptedError if the fork gets SIGKILL, which says nothing about the PCH.
        """
        if not (pid := os.fork()):
            agrees = False
            try:
                signal.setitimer(signal.ITIMER_PROF, _SECONDS)
                plain, fast = self._compile(_SOURCE), self._compile(_SOURCE, use=probe)
                agrees = fast[:3] == plain[:3] and bool(plain.binary) and not fast.trace.read
            finally:
                os._exit(not agrees)
        os.close(probe)
        if (status := os.waitpid(pid, 0)[1]) == signal.SIGKILL:
            raise InterruptedError("the check was killed, so there is no verdict")
        return "failed" if status else "passed"

    def _compile(
        self, source: str, create: int | None = None, use: int | None = None
    ) -> CompileResult:
        trace = Trace(IncludeContext("/check/src/check.cu"), {_HEADER: f"{SHIPPED}/kept.h"})
        request = Request("", (), f"compute_{self._traced.nvrtc.capabilities()[-1]}", "ptx")
        return self._traced.compile(request, source, trace, create, use)

    def _has(self, pch_folder: PchFolder, suffix: str) -> bool:
        return os.path.exists(self._path(pch_folder, suffix))

    def _path(self, pch_folder: PchFolder, suffix: str) -> str:
        return f"{pch_folder.folder}/{self._name}.{suffix}"
