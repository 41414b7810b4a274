"""Worker processes, started on demand. Any thread may call `compile`."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kcache.clients.cupy.installation import Toolchain
from kcache.model import entryfile, targets
from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.service import capacity
from kcache.service import protocol as wire
from kcache.support.errors import (
    CompileError,
    KcacheError,
    NoCompilerError,
    RefusedError,
    UsageError,
)

_BOOT = (
    "import os, sys; sys.path.append(sys.argv[1]); "
    "from kcache.service.tool_host import main; main(*sys.argv[2:]); os._exit(0)"
)
_ANSWER_SECONDS = 120
_REFUSED_TARGET = re.compile("invalid value for --gpu-architecture|with --nv_arch flag")  # sm_80a
_ENVIRONMENT = {
    "TZ": "UTC",  # for __DATE__ and __TIME__
    # NVRTC frees and takes back the same memory for every kernel; keep it mapped.
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Features(NamedTuple):
    capabilities: list[int]
    tracks_includes: bool
    has_pch: bool


class _Worker(NamedTuple):
    pid: int
    channel: socket.socket


class _Supervisor:
    """Our end of the process in worker.py."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.idle: list[_Worker] = []
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(_ANSWER_SECONDS)
        package_parent = os.path.abspath(f"{__file__}/../../..")
        arguments = [package_parent, str(theirs.fileno()), toolchain.library, toolchain.compiler]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=os.environ | _ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that it outlives Ctrl-C, to clean up
            )
        greeting, _ = wire.receive(self.channel)
        if "error" in greeting:
            self.close()
            raise OSError(greeting["error"])
        self.features = Features(**greeting)

    def fork(self) -> _Worker:
        wire.send(self.channel, {})
        pid, fds, _, _ = socket.recv_fds(self.channel, 32, 1)
        if not fds:
            raise ConnectionResetError
        os.set_inheritable(fds[0], False)
        return _Worker(int(pid), socket.socket(fileno=fds[0]))

    def stop(self, worker: _Worker) -> str:
        """Returns how the worker ended."""
        worker.channel.close()
        with suppress(OSError, ValueError):
            wire.send(self.channel, {"stop": worker.pid})
            return signal.Signals(-wire.receive(self.channel)[0]["status"]).name
        return "no signal"

    def close(self) -> None:
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)
        self.forget()
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def forget(self) -> None:
        for channel in (self.channel, *(worker.channel for worker in self.idle)):
            channel.close()


class Pool:
    def __init__(self, toolchain: Toolchain, timeout: float, slots: int | None = None) -> None:
        self.slots = slots or capacity.workers()
        self._free_slots = threading.Semaphore(self.slots)
        self.toolchain = toolchain
        self._timeout = timeout
        self._lock = threading.RLock()
        self._supervisor: _Supervisor | None = None
        self._closed = False

    def start(self) -> None:
        """Load the compiler in the background. A failure is met again by the first compile."""

        def load() -> None:
            with suppress(KcacheError):
                self._running()

        threading.Thread(target=load, daemon=True).start()

    @property
    def features(self) -> Features:
        return self._running().features

    def check_target(self, target: str) -> None:
        if targets.number(target) not in self.features.capabilities:
            raise self._unknown_target(target)

    def _unknown_target(self, target: str) -> UsageError:
        supported = ", ".join(f"sm_{number}" for number in self.features.capabilities)
        return UsageError(f"{self.toolchain.name} has no target {target}; it has {supported}")

    def compile(
        self, job: Job, precompile: bool = False, stand_ins: Mapping[str, str] | None = None
    ) -> Entry:
        """`stand_ins` maps the path of each of the user's headers to a file to read instead."""
        self.check_target(job.request.arch)
        order = {"job": job.to_json(), "timeout": self._timeout, "stand_ins": stand_ins}
        try:
            with self._free_slots:
                try:
                    reply, payload = self._ask(order | {"precompile": precompile})
                except ConnectionError:
                    if not precompile:
                        raise
                    reply, payload = self._ask(order | {"precompile": False})
        except TimeoutError:
            raise CompileError(
                f"{job.name} took over {self._timeout:g} s to compile; raise the timeout"
            ) from None
        except ConnectionError as error:
            raise CompileError(f"the compiler crashed on {job.name} ({error})") from None
        if "error" in reply:
            if not reply.get("refused"):
                raise CompileError(*reply["error"])
            if _REFUSED_TARGET.search(reply["error"][1]):
                raise self._unknown_target(job.request.arch)
            raise RefusedError(*reply["error"])
        return entryfile.decode(payload)

    def _ask(self, order: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        with self._lock:
            supervisor = self._running()
            worker = self._idle_worker(supervisor)
        try:
            worker.channel.settimeout(self._timeout)
            wire.send(worker.channel, order)
            reply = wire.receive(worker.channel)
        except BaseException as error:
            with self._lock:
                ending = supervisor.stop(worker)
            if isinstance(error, ConnectionError):
                raise ConnectionError(ending) from None
            raise
        supervisor.idle.append(worker)
        return reply

    def _idle_worker(self, supervisor: _Supervisor) -> _Worker:
        while supervisor.idle:
            worker = supervisor.idle.pop()
            worker.channel.setblocking(False)
            try:
                worker.channel.recv(1)
            except BlockingIOError:
                return worker
            supervisor.stop(worker)  # it died while idle, which is no kernel's fault
        return supervisor.fork()

    def _running(self) -> _Supervisor:
        with self._lock:
            if self._closed:
                raise CompileError("the compiler was stopped")
            if self._supervisor is None or self._supervisor.process.poll() is not None:
                try:
                    self._supervisor = _Supervisor(self.toolchain)
                except OSError as error:
                    raise NoCompilerError(
                        f"can't start {self.toolchain.library}: {str(error) or 'it crashed'}"
                    ) from None
            return self._supervisor

    def close(self) -> None:
        """Stops every worker at once. Their `compile` calls fail."""
        with self._lock:
            self._closed = True
            if self._supervisor:
                self._supervisor.close()

    def forget(self) -> None:
        """In a fork of this process: let go of the parent's workers, and leave them running."""
        if self._supervisor:
            self._supervisor.forget()
