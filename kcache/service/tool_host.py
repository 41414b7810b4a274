"""The clean process that loads NVRTC once, and the workers that it forks.

It is started afresh, so it has neither the user's `__main__` nor a CUDA context. When its
channel closes, however kcache ended, it stops the workers and deletes its scratch folder.
"""

import os
import signal
import socket
import sys
from contextlib import suppress

from kcache.model import entryfile
from kcache.model.request import Job
from kcache.service import protocol as wire
from kcache.service import scratch
from kcache.support.errors import CompileError, NoCompilerError, RefusedError
from kcache.tools.nvrtc.interpose import libc
from kcache.tools.nvrtc.runner import Builder

_PR_SET_PDEATHSIG = 1


def main(fd: str, library: str, compiler: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = socket.socket(fileno=int(fd))
    workers: set[int] = set()
    with suppress(ConnectionError), scratch.folder() as folder:
        try:
            builder = Builder(library, compiler, folder)
        except (OSError, NoCompilerError) as error:
            wire.send(channel, {"error": str(error)})
            return
        try:
            features = ("capabilities", "tracks_includes", "has_pch")
            wire.send(channel, {name: getattr(builder, name) for name in features})
            _supervise(channel, builder, workers)
        finally:
            for pid in workers:
                os.kill(pid, signal.SIGKILL)
            for pid in workers:
                os.waitpid(pid, 0)


def _supervise(channel: socket.socket, builder: Builder, workers: set[int]) -> None:
    while True:
        order, _ = wire.receive(channel)
        if pid := order.get("stop"):
            workers.remove(pid)
            os.kill(pid, signal.SIGKILL)
            wire.send(channel, {"status": os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])})
            continue
        ours, theirs = socket.socketpair()
        with ours, theirs:
            if not (pid := os.fork()):
                try:
                    channel.close()
                    theirs.close()
                    _work(ours, builder)
                finally:
                    os._exit(1)
            workers.add(pid)
            socket.send_fds(channel, [b"%d" % pid], [theirs.fileno()])


def _work(channel: socket.socket, builder: Builder) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    while True:
        order, _ = wire.receive(channel)
        job = Job.from_json(order.pop("job"))
        try:
            wire.send(channel, {}, entryfile.encode(builder.build(job, **order)))
        except CompileError as error:
            wire.send(channel, {"error": error.args, "refused": isinstance(error, RefusedError)})
        except Exception as error:
            wire.send(channel, {"error": [f"{job.name} failed in its worker: {error!r}"]})
