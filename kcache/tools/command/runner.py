"""Build a recorded command. Runs in a worker.

The command runs with its recorded paths, since its result may show them. The tracer lays the
recording's files over the machine's, and keeps every write inside a scratch folder.
"""

import os
import re
import subprocess
import tempfile

from kcache.model.request import Compiler, Job
from kcache.tools.command import compilers, folders, jobs, outputs, recordable, trace
from kcache.tools.command.arguments import Command, Option
from kcache.tools.command.derivation import Derivation
from kcache.tools.command.facts import Facts
from kcache.tools.running import Features, RunOptions, ToolOutput
from kcache.util import filesystem, libraries, text
from kcache.util.errors import InternalError, NoCompilerError, Uncacheable


class CommandRunner:
    """Runs one compiler's recorded commands, each in a scratch folder of its own."""

    features = Features([], tracks_includes=True, has_pch=False)

    def __init__(self, compiler: Compiler, scratch: str) -> None:
        _require_known(compiler.path)
        self._scratch = scratch

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        options, command = jobs.as_called(job)
        try:
            _check(job, options, command)
            with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                return _run(job, options, command, scratch)
        except (OSError, Uncacheable, NoCompilerError) as error:
            raise InternalError(f"can't build {job.name}: {error}") from None


def _require_known(path: str) -> None:
    if not compilers.is_found_here(path):
        remedy = "put its folder on PATH, or name it in CUDA_HOME"
        raise NoCompilerError(f"a recording may not run {path}, which is not found here; {remedy}")


def _check(job: Job, options: list[Option], command: Command) -> None:
    """Raise InternalError unless the job holds only what a recording may."""
    is_nvcc, cwd = compilers.is_nvcc(job.compiler.path), job.context.cwd
    installed = folders.installed(job.compiler.path)
    refused = [str(each) for each in options if not recordable.is_recordable(each, is_nvcc)]
    refused += (x for x in job.generated if not recordable.may_be_generated(x))
    refused += (x for x in job.generated if installed.match(x) or x[:1] != "/")
    refused += [] if cwd == "/" or recordable.may_be_generated(cwd) else [cwd]
    for path in (command.output, command.depfile):
        is_inside = os.path.normpath(f"/root{os.path.join(cwd, path)}").startswith("/root/")
        refused += [] if is_inside or not path else [path]
    if refused:
        raise InternalError(f"a recording may not pass {refused[0]} to a compiler")
    for name, value in (job.environment or {}).items():
        is_harmless = re.fullmatch(recordable.HARMLESS_VARIABLES.get(name, "(?!)"), value)
        if not (is_harmless or name in ("PATH", "TMPDIR") or os.environ.get(name) == value):
            raise InternalError(f"its program had {name}={value}; set the same to build it here")
    for host in (each.value for each in options if each.flag == "--compiler-bindir"):
        if "/" in host or not re.fullmatch(compilers.NAME, host):
            _require_known(host if not os.path.isdir(host) else f"{host}/gcc")


def _run(job: Job, options: list[Option], command: Command, scratch: str) -> ToolOutput:
    root, cwd, given = f"{scratch}/root", job.context.cwd, job.environment or {}
    written = [os.path.join(cwd, path) for path in (command.output, command.depfile) if path]
    for folder in (cwd, *map(os.path.dirname, (*job.generated, *written))):
        os.makedirs(root + folder, exist_ok=True)
    for path, content in job.generated.items():
        if not path.endswith("/"):
            with open(root + path, "wb") as file:
                file.write(text.encode(content))
    path_hash = outputs.path_hash(Facts(job).real(job.context.file))
    env = trace.variables_for(given, libraries.for_preloading("command_tracer"), path_hash)
    is_merged = given.get(recordable.STREAMS) == "merged"
    with open(filesystem.memory_file("kcache-trace"), "rb") as notes:
        os.ftruncate(notes.fileno(), trace.FILE_BYTES)
        env |= {trace.DESCRIPTOR: str(notes.fileno()), trace.OVERLAY: scratch, "TMPDIR": scratch}
        done = subprocess.run(
            [job.compiler.path, *(word for each in options for word in each.words)],
            cwd=root + cwd,
            env=env,
            pass_fds=[notes.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if is_merged else subprocess.PIPE,
        )
        start = notes.read(8)
        data = start + notes.read(int.from_bytes(start, "little"))
    stdout, stderr = (b"", done.stdout) if is_merged else (done.stdout, done.stderr)
    if done.returncode:
        return ToolOutput({}, None, log=text.decode(stdout + stderr))
    return Derivation(job, command, trace.Trace(data), scratch).output(stdout, stderr)
