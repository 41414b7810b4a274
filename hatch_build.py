"""Builds the C libraries in native/ for each supported machine, so that one wheel fits them all.

The compiler is Zig's, which comes as a wheel. So an install needs no compiler on the system, and
the libraries need no newer glibc than 2.28.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = ("x86_64", "aarch64")
FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden"]
LIBRARIES = {
    "audit": ["-ffreestanding", "-fno-stack-protector"],  # it uses no libc
    "client": [],
    "gcc_tracer": [],
}


class BuildLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, list[str]]) -> None:
        builds = [(machine, name) for machine in MACHINES for name in LIBRARIES]
        with ThreadPoolExecutor() as threads:
            build_data["artifacts"] += threads.map(lambda each: self._build(*each), builds)

    def _build(self, machine: str, name: str) -> str:
        library = Path(self.root, "kcache", "lib", machine, f"{name}.so")
        library.parent.mkdir(parents=True, exist_ok=True)
        sources = sorted(Path(self.root, "native", name).glob("*.c"))
        compiler = [sys.executable, "-m", "ziglang", "cc", f"--target={machine}-linux-gnu.2.28"]
        # Renamed into place, since an editable install may be in use.
        new = library.with_suffix(".new")
        arguments = [*FLAGS, *LIBRARIES[name], "-shared", "-s", *sources, "-o", new]
        subprocess.run([*compiler, *arguments], check=True)
        return f"/{new.replace(library).relative_to(self.root)}"
