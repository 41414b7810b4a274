"""The PCH cache: each PCH is built once, shared by workers, and kept for later runs if possible.

A compile that uses a PCH continues the trace that was recorded when the PCH was built.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import replace

from kcache.model.request import Compiler, IncludeContext, Job, digest_of
from kcache.tools.includes.checker import Checker
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc.pch import leading_includes, pch_file
from kcache.tools.nvrtc.pch.leading_includes import Split
from kcache.tools.nvrtc.pch.pch_file import Pch
from kcache.tools.nvrtc.pch.self_test import PchSelfTest
from kcache.tools.nvrtc.traced import CompileResult, TracedNvrtc
from kcache.tools.pch_folder import PchFolder, note_use
from kcache.tools.running import Precompile, RunOptions
from kcache.util.locks import locked

_SCRATCH_BYTES = 1 << 30


class PchCache:
    """Builds and reuses PCH files. Create it before the workers are forked.

    A PCH that can't be kept in the user's PCH folder goes to `scratch`.
    """

    def __init__(self, traced: TracedNvrtc, compiler: Compiler, scratch: str) -> None:
        self._traced = traced
        self._compiler = compiler
        self._scratch = PchFolder(scratch, _SCRATCH_BYTES)
        self._maker = os.urandom(8).hex()
        self._self_test = PchSelfTest(traced, self._name(), scratch)
        self._checker = Checker()
        self._open: tuple[str, Pch] | None = None  # the last one used, and its name

    def compile(self, job: Job, run_options: RunOptions) -> CompileResult | None:
        """Compile the job with a PCH, building that first if `run_options.precompile` allows.

        Return None if there is no usable PCH, the compile fails, or the PCH may have changed the
        result. The caller then does a plain compile.
        """
        parts = leading_includes.split(job.request, job.hints)
        if not (group := leading_includes.group(job, parts)):
            return None
        name, result = f"{self._name(group, *job.hints.late_macros)}.pch", None
        signatures = self._signatures(name, run_options.pch_folder)
        pch = self._pch(name, job, run_options.pch_folder)
        if not pch and run_options.precompile is not Precompile.IF_CACHED:
            is_inline = run_options.precompile is Precompile.INLINE
            # An inline build has a lock of its own, since its kernel may take long to compile.
            lock = f"{self._scratch.folder}/{name}.{run_options.precompile.name}"
            with suppress(OSError), locked(lock, 0 if is_inline else run_options.timeout) as held:
                if held and signatures == self._signatures(name, run_options.pch_folder):
                    pch, result = self._make(name, job, parts, run_options.pch_folder, is_inline)
            # Another worker may have built it. Waiters load it in parallel, outside the lock.
            pch = pch or self._pch(name, job, run_options.pch_folder)
        if not (pch and pch.is_usable) or _order_matters(parts, pch):
            return None
        if result is None:
            trace = pch.trace.continued(job.context)
            request = replace(job.request, options=parts.options)
            result = self._traced.compile(request, parts.joined(job.context), trace, use=pch.fd)
        fault = (
            "precompiled header" in result.log
            or (parts.deferred and parts.deferred in result.log)
            or _has_two_names(pch.trace, result.trace)
        )
        return result if result.binary and not fault else None

    def _name(self, *parts: str) -> str:
        named = (pch_file.FORMAT, self._compiler.identity, *parts)
        return digest_of(("header", part) for part in named)[:32]

    def _signatures(self, name: str, pch_folder: PchFolder | None) -> list[object]:
        return [place.signature(name) for place in filter(None, [self._scratch, pch_folder])]

    def _pch(self, name: str, job: Job, pch_folder: PchFolder | None) -> Pch | None:
        """Return the PCH of that name, or None unless it is intact and its headers are unchanged.

        One that another host process built also needs a passed self-test. It may be a mere record
        of a failed build; see `Pch.is_usable`.
        """
        if self._open and self._open[0] == name and self._open[1].holds():
            return self._open[1]
        for place in filter(None, [self._scratch, pch_folder]):
            if (fd := place.open(name)) is not None:
                disk = self._checker.replay(job.compiler, job.context)
                pch = pch_file.load(fd, disk, os.path.exists(self._intact_marker(fd)))
                if pch and (pch.maker == self._maker or self._self_test.has_passed(place)):
                    note_use(fd)
                    self._mark_as_intact(fd)
                    return self._remember(name, pch)
                os.close(fd)
        return None

    def _intact_marker(self, fd: int) -> str:
        """Return the path of a marker that says that a worker has found this exact file intact."""
        status = os.fstat(fd)
        return f"{self._scratch.folder}/whole-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"

    def _mark_as_intact(self, fd: int) -> None:
        with suppress(OSError), open(self._intact_marker(fd), "w"):
            pass

    def _remember(self, name: str, pch: Pch) -> Pch:
        """Keep the PCH open for the next job, in place of the last one."""
        if self._open:
            os.close(self._open[1].fd)
        self._open = (name, pch)
        return pch

    def _make(
        self, name: str, job: Job, parts: Split, pch_folder: PchFolder | None, with_kernel: bool
    ) -> tuple[Pch, CompileResult | None]:
        """Build a PCH. Return it, and the kernel's result if `with_kernel` is set, or else None.

        If the PCH failed or would be unsafe to share, its `is_usable` is False. Compiling the
        kernel in the same pass saves time, unless other workers wait for the PCH.
        """
        place = self._scratch
        if pch_folder and pch_folder.prepare() and not self._self_test.has_failed(pch_folder):
            place = pch_folder
            self._self_test.leave_probe(place)
        source = parts.joined(job.context) if with_kernel else parts.pch_source
        names = job.request.name_expressions if with_kernel else ()
        request = replace(job.request, options=parts.options, name_expressions=names)
        with place.new_file() as (fd, path):
            result = self._traced.compile(request, source, Trace(job.context), create=fd)
            made = result.trace.at_header_stop or result.trace
            # A header's warning would be lost to later users of the PCH. If the log may have one,
            # build the PCH again without the kernel to find out.
            if with_kernel and not _is_about_the_source(result.log, job.context):
                return self._make(name, job, parts, pch_folder, with_kernel=False)[0], result
            is_futile = _names_the_source(job, made) or (not with_kernel and bool(result.log))
            if is_futile or not made.reliable or made.problem():
                os.truncate(fd, 0)
            pch = self._remember(name, pch_file.seal(os.dup(fd), made, job, self._maker))
            # Keep a failure beyond this run only if it is sure to happen again.
            is_lasting = pch.is_usable or (is_futile and result.binary)
            is_kept = is_lasting and os.fstat(fd).st_size <= place.limit
            self._mark_as_intact(fd)
            shutil.move(path, f"{(place if is_kept else self._scratch).folder}/{name}")
        place.trim()
        return pch, result if with_kernel else None


def _names_the_source(job: Job, made: Trace) -> bool:
    """Return whether the PCH may use `__BASE_FILE__`, and so hold the name of this one source.

    `made` is the trace of the PCH's build.
    """
    word, request = "__BASE_FILE__", job.request
    in_files = any(word.encode() in file.raw for path in made.read if (file := made.files[path]))
    return in_files or any(word in x for x in (*request.options, *dict(request.headers).values()))


def _is_about_the_source(log: str, context: IncludeContext) -> bool:
    """Return whether no message in the log is located in a header. True for an empty log."""
    starts = (f"{context.line or context.display_name}(", " ", "Remark: ", "ptxas ")
    return all(x.startswith(starts) or " detected in the " in x for x in log.splitlines() if x)


def _has_two_names(made: Trace, used: Trace) -> bool:
    """Return whether the compile reached one of the PCH's files under two names, as by a link.

    `made` traces the PCH's build, and `used` the whole compile. `#pragma once` knows a file by its
    inode, but a PCH only by folder and name, so the file may have been included twice. An in-memory
    header has the inode of the file of the same name in the working directory.
    """
    precompiled = {file.identity for file in made.files.values() if file}
    first: dict[tuple[int, int], str] = {}
    for path, file in used.files.items():
        if file and file.identity in precompiled:
            other = first.setdefault(file.identity, path)
            if other != path and _in_real_folder(other) != _in_real_folder(path):
                return True
    return False


def _in_real_folder(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return os.path.realpath(folder), name


def _order_matters(parts: Split, pch: Pch) -> bool:
    """Return whether moving the includes above typedefs or a -D macro may change the result."""
    if not parts.hoisted_over and not parts.deferred:
        return False
    toolkit = pch.trace.context.toolkit_prefixes
    return bool(
        parts.hoisted_over & pch.macros
        or parts.deferred in pch.late_macros
        or not all(path.startswith(toolkit) for path in pch.trace.read)
    )
