"""The programs and libraries that the C library logs for a check, by a part of their paths.

uncached.py and unheard.py decide what those events mean.
"""

import os

from kcache.ipc.run_state import Event
from kcache.model.client_table import FRAMEWORKS

COMMANDS = ("nvcc", "ptxas", "ptxas-blackwell")
DRIVER_JIT = "libnvidia-ptxjitcompiler."
# Libraries with a compiler linked into them, by the start of their file names.
UNSEEN = {
    "warp.so": "Warp",
    "taichi_python.": "Taichi",
    "libnvinfer.": "TensorRT",
    "libnvoptix.": "OptiX",
    "_cutlass_ir.": "CuTe DSL",
}
COMPILERS = tuple(f"/{word}" for word in (*COMMANDS, DRIVER_JIT, *UNSEEN))
CLANG = "/bin/clang"  # to watch as well, if compiler commands are served
# The libraries that show that a process has imported a framework.
FRAMEWORK_LIBRARIES = tuple(framework.library for framework in FRAMEWORKS.values())


def path_of(event: Event) -> str:
    return os.fsdecode(bytes.fromhex(event["path"]))


def command_of(event: Event) -> list[str]:
    return os.fsdecode(bytes.fromhex(event["command"])).split("\0")[:-1]
