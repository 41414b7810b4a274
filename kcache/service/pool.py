"""The worker processes of one compiler, forked on demand by a host process that has loaded it."""

import json
import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from kcache import tools
from kcache.ipc import protocol, run_state, spawn
from kcache.ipc.messages import CompileOptions, Priority
from kcache.ipc.protocol import Head
from kcache.ipc.server import TICK_SECONDS, is_readable
from kcache.model import entryfile, targets
from kcache.model.entry import Entry
from kcache.model.request import Compiler, Job
from kcache.tools.running import Features, Precompile
from kcache.util import blobs, libraries
from kcache.util.errors import InternalError, NoCompilerError, Starved, UnknownTargetError
from kcache.util.processes import StarvationMonitor

_ANSWER_SECONDS = 25  # for a host to reply; a little less than a client waits for a heartbeat
_START_SECONDS = 120
_TRIES = 3

Check = Callable[[], None]  # called while waiting, and raises to cancel the wait


class _Worker(NamedTuple):
    """The service's handle on a worker process."""

    pid: int
    channel: socket.socket
    is_speculative: bool  # its priority is low, and can't be raised again
    session: str = ""  # the `CompileOptions.session` of its last job


class _Ended(Exception):
    """A worker or its host died before replying. `Pool.compile` retries or reports a crash.

    `signal` is what ended the worker, or SIGKILL if that is unknown.
    """

    def __init__(self, ending: signal.Signals) -> None:
        self.signal = ending


class _Host:
    """The service's handle on a host process (host.py). Use it only with its pool's lock held."""

    def __init__(self, compiler: Compiler) -> None:
        self.idle: list[tuple[_Worker, float]] = []  # each with the time when it became idle
        self.features: Features | None = None
        self._scratch = ""
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_ANSWER_SECONDS)
        tracer = libraries.for_preloading("getenv_tracer")
        inherited = run_state.without_hook(os.environ).get("LD_PRELOAD", "")
        with theirs:
            env = {**tools.named(compiler.tool).environment, "LD_PRELOAD": f"{inherited} {tracer}"}
            self._pid = spawn.start(
                spawn.Role.HOST, json.dumps(compiler), channel=theirs.fileno(), environment=env
            )

    def wait_until_loaded(self, check: Check) -> Features:
        while self.features is None:
            head, _ = _receive(self._channel, _START_SECONDS, check)
            protocol.raise_if_error(head)
            if "scratch" in head:
                self._scratch = head["scratch"]
            else:
                self.features = Features(**head)
        return self.features

    @property
    def has_ended(self) -> bool:
        return self.features is not None and is_readable(self._channel, 0)

    def worker(self, is_speculative: bool, session: str) -> _Worker:
        """Return an idle worker of the given priority, or else have the host fork one.

        Prefer one whose last job had this `session`, since it may hold that link open, and then the
        most recently used.
        """
        fitting = [each for each in self.idle if each[0].is_speculative == is_speculative]
        for idle in sorted(fitting, key=lambda each: (each[0].session != session, -each[1])):
            self.idle.remove(idle)
            if not is_readable(idle[0].channel, 0):
                return idle[0]
            self.stop(idle[0])  # it died while idle, which is no kernel's fault
        if len(self.idle) > 1:  # free memory by stopping a worker of the other priority
            self.stop(self.idle.pop(0)[0])
        protocol.send(self._channel, {"is_speculative": is_speculative})
        pid, fds, _, _ = socket.recv_fds(self._channel, 32, 1, socket.MSG_CMSG_CLOEXEC)
        if not fds:
            raise ConnectionResetError("it can't start a worker")
        return _Worker(int(pid), socket.socket(fileno=fds[0]), is_speculative)

    def stop(self, worker: _Worker) -> signal.Signals:
        """Kill a worker, and return the signal that ended it, which differs if it had crashed.

        Return SIGKILL if it exited by itself or the host does not answer, and for a speculative
        worker, whose end is not waited for.
        """
        worker.channel.close()
        with suppress(OSError, ValueError):
            protocol.send(self._channel, {"stop": worker.pid, "wait": not worker.is_speculative})
            return signal.Signals(-protocol.receive(self._channel)[0]["status"])
        return signal.SIGKILL

    def close(self) -> None:
        if self.features is None:  # still loading, and so not listening
            os.kill(self._pid, signal.SIGTERM)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
            self._channel.settimeout(5)
            while self._channel.recv(4096):  # until it has cleaned up and ended
                pass
        for channel in (self._channel, *(worker.channel for worker, _ in self.idle)):
            channel.close()
        with suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        if self._scratch:  # a killed host leaves its scratch folder behind
            shutil.rmtree(self._scratch, ignore_errors=True)


class Pool:
    """Runs each concurrent compile in its own worker. Thread-safe; callers limit how many run."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._lock = threading.Lock()
        self._host: _Host | None = None
        self._busy = 0
        self._last_work = time.monotonic()

    def features(self, check: Check, wanted: Sequence[str] = ()) -> Features:
        """Load the compiler if need be, and return its features. `check` may raise to cancel.

        Raise NoCompilerError if it does not load, and UnknownTargetError if it lacks one of the
        `wanted` targets.
        """
        for tries_left in reversed(range(_TRIES)):
            while not self._lock.acquire(timeout=TICK_SECONDS):
                check()
            try:
                features = self._running().wait_until_loaded(check)
                break
            except NoCompilerError:
                self._drop_host()
                raise
            except OSError as error:
                self._drop_host()
                if not tries_left:
                    raise NoCompilerError(f"can't start {self._compiler.path}: {error}") from None
            finally:
                self._lock.release()
        for target in set(wanted) - {targets.DEFAULT}:
            if features.capabilities and targets.number(target) not in features.capabilities:
                raise UnknownTargetError.of(self._compiler.name, target, features.capabilities)
        return features

    def start(self) -> None:
        """Have the compiler loaded in the background."""
        with self._lock, suppress(OSError):
            self._running()

    def compile(
        self,
        job: Job,
        options: CompileOptions,
        check: Check,
        cpus: Sequence[int] = (),
        is_in_demand: Callable[[], bool] = lambda: False,
    ) -> Entry:
        """Compile the job on a worker bound to `cpus`. A compile error is returned as an entry too.

        Raise InternalError on a timeout, or if the worker dies and no retry helps. A speculative
        compile raises Starved if it gets too little CPU time while `is_in_demand()` says that a
        program may be waiting for it.
        """
        options = options._replace(miss=None, speculation=None)
        for _ in range(_TRIES):
            check()
            head = {"job": msgspec.to_builtins(job), "options": options, "cpus": list(cpus)}
            self.features(check, [job.request.arch])
            try:
                reply, payload = self._ask(head, options, check, is_in_demand)
            except TimeoutError:
                problem = f"{job.name} took over {options.timeout:g} s to compile"
                raise InternalError(f"{problem}; raise the timeout") from None
            except _Ended as ended:
                ending = ended.signal
                # Retry after a kill, which comes from outside, or a crash that a PCH may explain.
                if ending not in (signal.SIGKILL, signal.SIGTERM) and not options.precompile:
                    break
                options = options._replace(precompile=Precompile.NEVER)
            else:
                protocol.raise_if_error(reply)
                return entryfile.decode(blobs.of(payload))
        raise InternalError(f"the compiler crashed on {job.name} ({ending.name})")

    def _ask(
        self, head: Head, options: CompileOptions, check: Check, is_in_demand: Callable[[], bool]
    ) -> tuple[Head, bytes]:
        """Send a job to a worker, and return its reply: any error in the head, or an entry file.

        Raise `_Ended` if the worker or the host died. Kill the worker and raise on a timeout, if
        `check` raises to cancel, or if the worker is speculative and gets too little CPU time while
        `is_in_demand()` says that a program may be waiting for it.
        """

        def check_worker() -> None:
            check()
            if worker.is_speculative and monitor.is_starved(is_in_demand()):
                raise Starved

        with self._lock:
            try:
                if (host := self._host) is None or host.features is None:
                    raise ConnectionResetError
                worker = host.worker(options.priority is Priority.SPECULATIVE, options.session)
            except OSError:
                raise _Ended(signal.SIGKILL) from None
            self._busy += 1
        reply, monitor = None, StarvationMonitor(worker.pid)
        try:
            worker.channel.settimeout(options.timeout)
            protocol.send(worker.channel, head)
            reply = _receive(worker.channel, options.timeout, check_worker)
        except ConnectionError:
            pass
        finally:
            with self._lock:
                self._busy, self._last_work = self._busy - 1, time.monotonic()
                if reply:
                    host.idle.append((worker._replace(session=options.session), self._last_work))
                else:
                    ending = host.stop(worker)
        if not reply:
            raise _Ended(ending)
        return reply

    def _running(self) -> _Host:
        """Return the host, after starting one if none is running."""
        if self._host and self._host.has_ended:
            self._drop_host()
        self._last_work = time.monotonic()
        self._host = self._host or _Host(self._compiler)
        return self._host

    def _drop_host(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()

    def stop_idle(self, seconds: float) -> None:
        """Stop workers that have been idle for `seconds`, and the host if the whole pool has.

        Do nothing if another thread holds the pool's lock.
        """
        if not self._lock.acquire(blocking=False):
            return
        try:
            since = time.monotonic() - seconds
            if not self._busy and self._last_work < since:
                self._drop_host()
            while self._host and self._host.idle and self._host.idle[0][1] < since:
                self._host.stop(self._host.idle.pop(0)[0])
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._drop_host()


def _receive(channel: socket.socket, seconds: float, check: Check) -> tuple[Head, bytes]:
    deadline = time.monotonic() + seconds
    while not is_readable(channel, TICK_SECONDS):
        check()
        if time.monotonic() > deadline:
            raise TimeoutError("it does not answer")
    return protocol.receive(channel)
