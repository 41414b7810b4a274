"""For `doctor`: have a process call NVRTC as any program would, and check that kcache answers."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from kcache.model.findings import Finding, Health
from kcache.run import environment
from kcache.util import libraries

_SUBJECT = "clients"
_PROGRAM = """
import ctypes, sys
nvrtc, program, size = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p(), ctypes.c_size_t()
source = b"__global__ void self_test() {}"
nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None)
failed = nvrtc.nvrtcCompileProgram(program, 0, None)
nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size))
sys.exit(failed or size.value < 2)
"""


def finding(clients: Sequence[str], nvrtc: str) -> Finding:
    """Return `doctor`'s finding on the C library, tested with the NVRTC at the path `nvrtc`.

    No test runs unless "native" is among the enabled `clients`, or if `nvrtc` is "".
    """
    unseen = "no direct call to NVRTC is seen"
    if "native" not in clients:
        return Finding(_SUBJECT, Health.OK, f"{unseen}, as the setting says")
    if not libraries.path("hook"):
        remedy = "install kcache with pip, on x86-64 or AArch64"
        return Finding(_SUBJECT, Health.NOTE, f"the C library is not built, so {unseen}", remedy)
    if not environment.can_preload():
        detail = "LD_PRELOAD can't hold kcache's path, so only Python programs' compiles are seen"
        return Finding(_SUBJECT, Health.NOTE, detail, "install it in a path with no space or colon")
    if not nvrtc:
        return Finding(_SUBJECT, Health.NOTE, "not tried, since there is no NVRTC here")
    if not (problem := _problem(nvrtc)):
        return Finding(_SUBJECT, Health.OK, "a call to NVRTC through the C library was answered")
    detail = f"a call to NVRTC through the C library was not answered: {problem}"
    return Finding(
        _SUBJECT, Health.NOTE, detail, "leave native out of the clients setting to do without it"
    )


def _problem(nvrtc: str) -> str:
    """Compile a kernel through the C library into a new store. Return what went wrong, or ""."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="kcache-doctor-", ignore_cleanup_errors=True)
        with folder as store:
            own = {"KCACHE_DIR": store, "KCACHE_FROZEN": "0", "KCACHE_LOOK_AHEAD": "0"}
            env = environment.for_command(["native"]) | own
            command = [sys.executable, "-S", "-c", _PROGRAM, nvrtc]
            done = subprocess.run(command, env=env, capture_output=True, timeout=120)
            is_stored = any(files for path, _, files in os.walk(store) if "/entries/" in path)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if is_stored and not done.returncode:
        return ""
    return done.stderr.decode(errors="replace").strip() or "nothing was stored"
