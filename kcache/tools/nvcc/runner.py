"""Compile one job with nvcc. Runs in a worker."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from kcache.model.request import NO_FOLDER, Clock, Compiler, IncludeContext, Job
from kcache.tools import clock, ptxas, variables
from kcache.tools.includes import conditions
from kcache.tools.includes.headers import InstalledHeaders
from kcache.tools.includes.trace import Trace
from kcache.tools.nvcc import options, toolchain
from kcache.tools.nvcc.lookups import derive
from kcache.tools.nvcc.options import SOURCE_NAME
from kcache.tools.nvcc.replay import GccReplay
from kcache.tools.nvcc.tracer import GccTracer, write_source
from kcache.tools.option_syntax import embeds_paths
from kcache.tools.running import Features, RunOptions, ToolOutput
from kcache.tools.source_paths import line_directive
from kcache.util.errors import (
    CompilerReplacedError,
    InternalError,
    NoCompilerError,
    UnknownTargetError,
)

_FIXED_VARIABLES = {
    "LC_ALL": "C",
    "CCACHE_DISABLE": "1",  # if gcc is a link to ccache, a hit there would leave no trace
}
_TRANSIENT_ERROR = re.compile(
    r"(?im)^\S.*(out of memory|memory allocation fail|bad_alloc|internal (compiler )?error"
    r"|no space left|quota exceeded|died due to signal|killed|cannot fork|temporarily unavailable"
    r"|(could not|cannot|can't) (open|create|write) output)"
)
_REFUSED_TARGET = re.compile("^nvcc fatal.*Unsupported gpu architecture")
_NOWHERE = "kcache-nowhere.h"
_SELF_TEST = f'#if __has_include("{_NOWHERE}")\n#endif\n#include "near.h"\n'
_SIGNALLED = range(128, 160)  # as a shell reports it


class NvccRunner:
    """Runs nvcc with its includes traced. Each job runs in a temporary folder of its own."""

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        if toolchain.identify(compiler.path) != compiler:
            raise CompilerReplacedError("nvcc")
        self._toolchain = toolchain.of(compiler.path)
        self._signature = toolchain.signature(compiler.path)
        self._variables = {**self._toolchain.variables, **_FIXED_VARIABLES}
        self._overridden = toolchain.overridden_variables(self._toolchain.root)
        self._scratch = scratch
        self._system_headers = InstalledHeaders()
        self._system_folders: dict[str, str] = {}
        try:
            listing = [self._toolchain.command[0], "--list-gpu-arch"]
            with subprocess.Popen(listing, stdout=subprocess.PIPE, env=self._base_env()) as lister:
                tracks = self._learn_system_folders()
                numbers = re.findall(rb"compute_(\d+)", lister.communicate()[0])
        except OSError as error:
            raise NoCompilerError(f"can't run nvcc: {error}") from None
        self.features = Features(sorted(set(map(int, numbers))), tracks, has_pch=False)

    def _base_env(self) -> dict[str, str]:
        """Return the environment for start-up checks: no variables that add flags or folders."""
        kept = {k: v for k, v in self._variables.items() if k not in toolchain.INPUT_VARIABLES}
        return kept | {"NVCC_CCBIN": self._toolchain.host}

    def _learn_system_folders(self) -> bool:
        """Find the system include folders, by having nvcc search for a header that doesn't exist.

        This is also the tracer's self-test: return whether the trace was as expected. Raise
        NoCompilerError if the host compiler can't compile C++.
        """
        with self._folder(_SELF_TEST) as folder:
            substitutes = {"/check/near.h": f"{folder}/near.h"}
            trace = _OverlayTrace(IncludeContext("/check/check.cu"), substitutes)
            with open(f"{folder}/near.h", "w"):
                tracer = GccTracer(trace, folder, {})
            command = [self._toolchain.command[0], f"-I{tracer.sentinel}", "-E", "-o", "out"]
            # Preprocess as C++, which skips CUDA's headers but still searches their folders.
            status, log = tracer.run([*command, "-x", "c++", SOURCE_NAME], self._base_env())
        if status and re.search("cc1plus|Failed to preprocess host compiler", log):
            raise NoCompilerError(f"nvcc's host compiler can't compile C++; install g++\n{log}")
        probes = (path for path in tracer.trace.files if path.endswith(f"/{_NOWHERE}"))
        folders = [os.path.dirname(path) for path in probes][1:]
        for each in folders:
            real = os.path.realpath(each)
            self._system_folders |= {each: real, real: real}
        self._traces_reads = "/check/near.h" in tracer.trace.read
        return _NOWHERE in tracer.trace.searched and "/check/near.h" in tracer.unsearched

    @contextmanager
    def _folder(self, source: str) -> Iterator[str]:
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                write_source(folder, source)
                yield folder
        except OSError as error:
            raise InternalError(f"can't run nvcc: {error}") from None

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        request, context, binary = job.request, job.context, b""
        with self._folder(_line_directive(context) + request.source) as folder:
            trace = Trace(context, run_options.substitutes)
            tracer = GccTracer(trace, folder, self._system_folders_at(context))
            env = self._variables | {clock.VARIABLE: str((job.clock or Clock()).seconds)}
            log, status = "", 0
            for step in self._steps(job, tracer.sentinel):
                if not status:
                    status, printed = tracer.run([*self._toolchain.command, *step], env)
                    log += printed.replace(f"{folder}/", "").replace(f"{NO_FOLDER}/", "")
            with suppress(FileNotFoundError), open(f"{folder}/out", "rb") as file:
                binary = b"" if status else file.read()
            read = variables.logged(tracer.variables_log)
            unset = tuple(name for name in read if name not in self._overridden)
        self._raise_unless_repeatable(job, tracer, status, log, binary)
        log, report = ptxas.split_off_report(log, request.options)
        output = ToolOutput({}, includes=None, log=log, unset_variables=unset)
        if binary:
            output = output._replace(outputs={request.emit: binary}, report=report)
        if not (self.features.tracks_includes and self._is_fully_traced(tracer)):
            return output
        if not self._traces_reads:  # reads can't be told from probes, so count every file as read
            trace.read.update(path for path, file in trace.files.items() if file)
        folders = list(dict.fromkeys(self._system_folders.values()))
        includes, copies = derive(
            tracer, request, self._toolchain.root, folders, self._system_headers.read
        )
        if embeds_paths(options.parse(shlex.split(self._toolchain.flags)).options):
            includes = conditions.added(includes, ("site", "called"), context)
        texts = (request.source, *request.options, *(copy.text for copy in copies.values()))
        kinds = conditions.kinds_for_file_macros(texts, has_headers=bool(copies))
        includes = conditions.added(includes, kinds, context)
        replay = GccReplay(context, trace.snapshot, self._system_headers.read, self._toolchain.root)
        replay.leave_out(folders)
        output = output._replace(clock_macros=clock.macros_of(request, trace.texts()))
        return output._replace(includes=replay.with_header_folders(includes), copies=copies)

    def _system_folders_at(self, context: IncludeContext) -> Mapping[str, str]:
        """Map each spelling of a system folder, including the context's, to its real path."""
        reals = {folder: os.path.realpath(folder) for folder in context.search}
        return self._system_folders | {k: v for k, v in reals.items() if v in self._system_folders}

    def _steps(self, job: Job, sentinel: str) -> Iterator[Sequence[str]]:
        """Yield the arguments of each nvcc run: a compile, and with -dc a device link."""
        request, number = job.request, job.request.arch.partition("_")[2]
        searched = (folder for folder in job.context.search if not folder.startswith(NO_FOLDER))
        common = [f"-gencode=arch=compute_{number},code=sm_{number}"]
        common += options.as_arguments(o for o in request.options if o != options.SEPARATE)
        compiling = [*common, *(f"-I{folder}" for folder in (sentinel, *searched)), ptxas.VERBOSE]
        if options.SEPARATE in request.options:
            yield [*compiling, options.SEPARATE, SOURCE_NAME, "-o", "kernel.o"]
            yield [*common, "--cubin", "--device-link", "kernel.o", "-o", "out"]
        else:
            yield [*compiling, f"--{request.emit}", SOURCE_NAME, "-o", "out"]

    def _is_fully_traced(self, tracer: GccTracer) -> bool:
        """Return whether the trace is complete, and the key covers the programs that ran.

        Only programs that affect device code count.
        """
        ran = {p for p in tracer.programs if os.path.basename(p) in toolchain.DEVICE_PROGRAMS}
        return tracer.passes > 0 and not tracer.unfinished and ran <= set(self._toolchain.files)

    def _raise_unless_repeatable(
        self, job: Job, tracer: GccTracer, status: int, log: str, binary: bytes
    ) -> None:
        """Raise unless the result is fit to store: a binary, or a compile error that would recur.

        A refused target raises, and so do a replaced nvcc and an invalid trace, even with a binary.
        """
        failed = f"{job.name} failed to compile"
        if toolchain.signature(job.compiler.path) != self._signature:
            raise CompilerReplacedError("nvcc")
        if problem := tracer.trace.problem():
            raise InternalError(failed, problem)
        if _REFUSED_TARGET.search(log):
            known = self.features.capabilities
            raise UnknownTargetError.of(job.compiler.name, job.request.arch, known)
        has_error_status = status > 0 and status not in _SIGNALLED
        if not binary and (not has_error_status or not log or _TRANSIENT_ERROR.search(log)):
            raise InternalError(failed, log or f"nvcc ended with status {status}, and made nothing")


def _line_directive(context: IncludeContext) -> str:
    """Return the `#line` to put before the source, or "" if it needs none.

    gcc is told the source's absolute path, so a string needs a `#line` to get its short name.
    """
    is_string = not (context.file or context.line)
    return f'#line 1 "{SOURCE_NAME}"\n' if is_string else line_directive(context)


class _OverlayTrace(Trace):
    """A trace that reads a path from disk if it has no substitute. `Trace` calls it missing."""

    def real_path(self, path: str) -> str:
        return (self.substitutes or {}).get(path, path)
