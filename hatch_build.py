"""Builds the C code in native/: the libraries for each supported machine, and the `kcache` command.

The compiler is Zig's, which comes as a wheel. So an install needs no compiler on the system, and
the libraries need no newer glibc than 2.28.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = ("x86_64", "aarch64")
LIBRARIES = ("hook", "client", "gcc_tracer", "getenv_tracer")
FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden"]
WITHOUT_LIBC = ("hook", "launcher")  # they run in, or as, processes that may have any libc


class BuildNativeCode(BuildHookInterface):
    def initialize(self, version, build_data):
        builds = [(name, machine) for machine in MACHINES for name in LIBRARIES]
        with ThreadPoolExecutor() as threads:
            build_data["artifacts"] += threads.map(lambda each: self._library(*each), builds)
        detour = Path(self.root, "kcache/lib/libasan.so.detour/README")
        detour.parent.mkdir(exist_ok=True)
        detour.write_text("run/environment.py says why LD_PRELOAD leads through this folder.\n")
        build_data["artifacts"].append(f"/{detour.relative_to(self.root)}")
        machine = os.uname().machine
        self._build("launcher", machine, "-static", "build/kcache")
        build_data["shared_scripts"] = {"build/kcache": "kcache"}
        build_data["tag"] = f"py3-none-linux_{machine}"

    def _library(self, name, machine):
        self._build(name, machine, "-shared", path := f"kcache/lib/{machine}/{name}.so")
        return f"/{path}"

    def _build(self, name, machine, kind, path):
        def run(*arguments):
            command = [sys.executable, "-m", "ziglang", "cc", f"--target={machine}-linux-gnu.2.28"]
            subprocess.run([*command, *arguments], check=True)

        compiling, linking = FLAGS, [kind, "-s"]
        if name in WITHOUT_LIBC:
            compiling = [*compiling, "-ffreestanding", "-fno-stack-protector"]
            linking.append("-nostdlib")
        output = Path(self.root, path)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            for source in Path(self.root, "native", name).glob("*.c"):
                run(*compiling, "-c", source, "-o", f"{folder}/{source.stem}.o")
            run(*linking, *sorted(Path(folder).iterdir()), "-o", f"{folder}/{output.name}")
            os.replace(f"{folder}/{output.name}", output)  # an editable install may be using it
