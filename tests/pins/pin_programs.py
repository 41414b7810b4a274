"""The programs and commands of the stateful test. Each runs in a fork of a prepared interpreter.

They also work with release 0.3.0, so that the test can be run on that.
"""

import atexit
import gc
import os
import pkgutil
import signal
import sys
import time
import traceback
import types
from importlib import import_module
from operator import attrgetter

import users
from cupy.cuda import compiler

import kcache
from kcache import settings
from kcache.clients.components import Components
from kcache.util import locks

try:
    from kcache.clients.frameworks.artifacts import ArtifactCache, ArtifactRequest, Kind
except ImportError:  # release 0.3.0
    from kcache.model.artifact import ArtifactRequest, Kind

    ArtifactCache = attrgetter("artifacts")

# For each program, its kernels and its graphs. The last two differ only in their builds.
PROGRAMS = {"v0": ("ab", "x"), "v1": ("bc", "xy"), "v2": ("", "yz"), "v3": ("cd", "x")}
PROGRAMS["v4"] = PROGRAMS["v3"]

compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__
for module in pkgutil.walk_packages(kcache.__path__, "kcache."):
    if module.name.split(".")[1] not in ("service", "run") and "frameworks" not in module.name:
        import_module(module.name)
compiler._get_nvrtc_version()  # which loads NVRTC, so that no fork has to
import_module("typer._adapters")
import_module("cryptography.hazmat.primitives.asymmetric.ed25519")
# The wait for a stalled command's lock passes a thousand times as fast.
locks.time = types.SimpleNamespace(
    monotonic=lambda: time.monotonic() * 1000, sleep=time.sleep, time=time.time
)
gc.freeze()


def program(name, record=None):
    """Run a program. It compiles with CuPy, and keeps graphs, which kcache can't rebuild."""
    if record:
        kcache.Cache().install(record)
        os.environ["KCACHE_RUN_RECORDING"] = os.path.abspath(record)
    else:
        kcache.Cache().install()
    kernels, graphs = PROGRAMS[name]
    for kernel in kernels:
        source = f'extern "C" __global__ void {kernel}_{kernel}() {{}}'
        assert f"{kernel}_{kernel}".encode() in compiler.compile_using_nvrtc(source, arch="90")[0]
    artifacts = ArtifactCache(Components(chosen := settings.load()))
    for graph in graphs:
        request = ArtifactRequest("other", Kind.GRAPH, graph, graph, "0.1", "sm_90")
        if artifacts.get(request, dict) != (files := {"graph": graph.encode()}):
            assert not chosen.frozen, f"the graph {graph} is missing"
            artifacts.put(request, dict, files, 1)


def command(*words):
    sys.argv = ["kcache", *words]
    import_module("kcache.__main__").main()


def start(work, user=None, env=None, fault=None, log=os.devnull):
    """Call `work` in a fork, and return its process id.

    `fault` is a signal and a number N. The fork sends itself that at its Nth change to a file.
    """
    if pid := os.fork():
        return pid
    status = 70
    try:
        for fd in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), fd)
        os.environ.update(env or {})
        if user:
            users.become(user)
        if fault:
            _inject(*fault)
        status = work() or 0
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)


def _inject(number, left):
    def at_a_change(event, arguments):
        nonlocal left
        paths = str(arguments[:2]) if event in ("os.rename", "os.link", "os.remove") else ""
        if any(part in paths for part in ("/entries/", "/pins/", "/releases-v1/")):
            left -= 1
            if not left:
                os.kill(os.getpid(), number)

    sys.addaudithook(at_a_change)


def wait(pid):
    """Return a fork's exit status, or None if it has stalled."""
    status = os.waitpid(pid, os.WUNTRACED)[1]
    return None if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status)


def resume(pid):
    os.kill(pid, signal.SIGCONT)
    return wait(pid)
