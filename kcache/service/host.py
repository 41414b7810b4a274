"""The host process, which loads one compiler, and the workers that it forks.

NVRTC gains nothing from threads, so each concurrent compile has its own process. As forks of one
host, workers start quickly and can share precompiled headers. When the host's channel closes,
however the service ended, the host stops its workers and deletes its scratch folder.
"""

import array
import ctypes
import fcntl
import glob
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from _socket import SCM_RIGHTS, SOL_SOCKET, socket, socketpair
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from msgspec import convert

from kcache import tools
from kcache.ipc import protocol
from kcache.ipc.messages import CompileOptions, Priority
from kcache.model import entryfile
from kcache.model.entry import Entry, Head, Includes, Inputs
from kcache.model.request import Clock, Compiler, Job
from kcache.tools import clock
from kcache.tools.running import Runner, ToolOutput

_PR_SET_PDEATHSIG = 1
# The fields that a tool's output and an entry have in common.
_COPIED = ("lowered_names", "log", "report", "stdout", "stderr", "unset_variables", "clock_macros")
# Not the lowest priority, since even a killed worker needs some CPU time to release its locks.
_SPECULATIVE_NICENESS = 10


def main(channel: socket, argument: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    compiler = Compiler(*json.loads(argument))
    workers: set[int] = set()
    with suppress(ConnectionError), _scratch_folder() as folder:
        protocol.send(channel, {"scratch": folder})
        try:
            runner = tools.named(compiler.tool).start(compiler, folder)
        except Exception as error:
            return protocol.send(channel, protocol.encode_error(error))
        signal.siginterrupt(signal.SIGTERM, True)  # NVRTC reinstalls the handler without this
        try:
            protocol.send(channel, runner.features._asdict())
            _supervise(channel, runner, workers)
        finally:
            for pid in workers:
                _kill(pid)
            with suppress(ChildProcessError):
                while True:
                    os.wait()


def _supervise(channel: socket, runner: Runner, workers: set[int]) -> None:
    """Serve the pool's messages until the channel closes, which raises ConnectionError.

    Each message asks either to kill a worker and report its exit status, or to fork one and send
    back its pid and socket. `workers` is kept up to date with their pids.
    """
    dying: set[int] = set()
    while True:
        head, _ = protocol.receive(channel)
        if pid := head.get("stop"):
            workers.remove(pid)
            _kill(pid)
            status = os.waitpid(pid, 0)[1] if head["wait"] else signal.SIGKILL
            protocol.send(channel, {"status": os.waitstatus_to_exitcode(status)})
            dying = {each for each in dying if not os.waitpid(each, os.WNOHANG)[0]}
            if not head["wait"]:
                dying.add(pid)
            continue
        ours, theirs = socketpair()
        with closing(ours), closing(theirs):
            if not (pid := os.fork()):
                try:
                    channel.close()
                    theirs.close()
                    os.nice(_SPECULATIVE_NICENESS if head["is_speculative"] else 0)
                    _work(ours, runner)
                finally:
                    os._exit(1)
            os.setpgid(pid, pid)
            workers.add(pid)
            passed = array.array("i", [theirs.fileno()])
            channel.sendmsg([b"%d" % pid], [(SOL_SOCKET, SCM_RIGHTS, passed)])


def _kill(worker: int) -> None:
    """Kill a worker's whole process group, since a tool may run programs."""
    with suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)


def _cpu_seconds() -> float:
    used = os.times()
    return time.process_time() + used.children_user + used.children_system


def _work(channel: socket, runner: Runner) -> None:
    """Compile the jobs that arrive on the channel, one at a time. This is a worker's main loop."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while True:
        head, _ = protocol.receive(channel)
        job, options = convert(head["job"], Job), convert(head["options"], CompileOptions)
        with suppress(OSError):
            os.sched_setaffinity(0, head["cpus"])
        try:
            started = _cpu_seconds()
            output = runner.run(job, options.run_options)
            seconds = _cpu_seconds() - started + output.earlier_seconds
            entry = _entry(job, options, output, round(seconds, 3))
            reply: tuple[protocol.Head, bytes] = {}, entry.file.read()
        except Exception as error:
            reply = protocol.encode_error(error), b""
        protocol.send(channel, *reply)


def _entry(job: Job, options: CompileOptions, output: ToolOutput, seconds: float) -> Entry:
    includes = output.includes
    time_seen = job.clock if job.clock and output.clock_macros else Clock()
    if includes and output.clock_macros:
        includes = includes.with_condition("clock", clock.shown(output.clock_macros, time_seen))
    head = Head.of(
        job,
        includes,
        seconds,
        pch=output.precompiled,
        speculative=options.priority is Priority.SPECULATIVE,
        failed=not output.outputs,
        clock=time_seen,
        **{name: getattr(output, name) for name in _COPIED},
    )
    inputs = Inputs(job.request, includes or Includes(), output.copies)
    return entryfile.create(head, inputs, output.outputs)


_PREFIX = "kcache-worker-"


def _scratch_parent() -> str:
    try:
        return tempfile.gettempdir()
    except OSError:  # a read-only container
        return "/dev/shm"


@contextmanager
def _scratch_folder() -> Iterator[str]:
    _remove_abandoned_scratch()
    path = f"{os.path.realpath(_scratch_parent())}/{_PREFIX}{os.urandom(8).hex()}"
    try:
        with suppress(OSError):  # only precompiled headers need it
            os.mkdir(path, 0o700)
            fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)  # held until all forks end
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def _remove_abandoned_scratch() -> None:
    for path in glob.glob(f"{glob.escape(_scratch_parent())}/{_PREFIX}*"):
        with suppress(OSError):
            fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(fd)
                if status.st_uid == os.getuid() and abs(time.time() - status.st_mtime) > 10:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(fd)
