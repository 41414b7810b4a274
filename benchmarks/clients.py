"""Time programs that call NVRTC by themselves, with a full store and without kcache.

python benchmarks/clients.py [ROW]...

The rows are the programs in programs/, `cold-compute`, `cold-special`, `import`, `miss` and
`link`. The last two need no GPU. It needs gcc too, and exits 1 if a target is missed.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import KCACHE, in_turns, median, run

from kcache.clients import registry
from kcache.util import libraries

HERE = Path(__file__).resolve().parent
PROGRAMS = ["compute", "core", "special", "water"]
NVRTC = """
import ctypes, os, sys, time
nvrtc = ctypes.CDLL(sys.argv[1])
def compile_it(source, *options):
    program, started = ctypes.c_void_p(), time.perf_counter()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    words = (ctypes.c_char_p * (len(options) + 1))(b"-arch=sm_90", *map(os.fsencode, options))
    assert not nvrtc.nvrtcCompileProgram(program, len(words), words)
    return time.perf_counter() - started
compile_it("")  # so that the proxy and the service are up
"""
THEN_RUN = NVRTC + "import subprocess; sys.exit(subprocess.call(sys.argv[2:]))"
LINK = """
import ctypes, sys, time
linker, link = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
kernel = '''.version 8.0
.target sm_90
.address_size 64
.visible .entry k%d(.param .u64 p) {
  .reg .f32 x; .reg .u64 a;
  ld.param.u64 a, [p]; ld.global.f32 x, [a]; sin.approx.f32 x, x; st.global.f32 [a], x; ret;
}'''
inputs = [(kernel % number).encode() + bytes(1) for number in range(300)]
started = time.perf_counter()
linker.nvJitLinkCreate(ctypes.byref(link), 1, (ctypes.c_char_p * 1)(b"-arch=sm_90"))
for ptx in inputs:
    assert not linker.nvJitLinkAddData(link, 2, ptx, ctypes.c_size_t(len(ptx)), b"k")
assert not linker.nvJitLinkComplete(link)
print(f"{time.perf_counter() - started:f}", file=sys.stderr)
"""
MISSES = {
    "a small kernel": ("", "x[i] = sinf(x[i]) + powf(x[i], SOME)", 20),
    "cuda_fp16.h": ("cuda_fp16.h", "x[i] = __half2float(hsin(__float2half(x[i] + SOME)))", 1),
    "CUB": (
        "cub/block/block_reduce.cuh",
        "x[i] = cub::BlockReduce<float, 64>().Sum(x[i] + SOME)",
        1,
    ),
}


class Bench:
    def __init__(self, folder):
        self.folder, self.rows, self.profile = Path(folder), [], registry.find()
        shutil.copy(libraries.path("hook"), folder)
        stopwatch = ["-O2", "-shared", "-fPIC", HERE / "stopwatch.c", "-o", f"{folder}/client.so"]
        subprocess.run(["gcc", *stopwatch], check=True)

    def fresh(self, store=None):
        """Return variables for a new home folder, so that every library's own cache is empty."""
        home = tempfile.mkdtemp(dir=self.folder)
        os.mkdir(f"{home}/.cache")
        folders = {"HOME": home, "XDG_CACHE_HOME": f"{home}/.cache", "OPENMM_CACHE_DIR": home}
        return folders | {"KCACHE_DIR": store or f"{home}/store", "CUDA_CACHE_PATH": home}

    def add(self, name, ours, peer, target):
        self.rows.append(peer / ours >= target)
        print(
            f"{name:<34}{ours:7.3f} s against {peer:7.3f} s: {peer / ours:6.2f} ({target:.2f})",
            flush=True,
        )

    def program(self, name):
        program, store = [sys.executable, HERE / f"programs/{name}.py"], self.folder / name
        timed = ["env", f"LD_PRELOAD={self.folder}/hook.so"]
        stock = run([*timed, *program], self.fresh())
        run([*KCACHE, "run", "--", *program], self.fresh(store))
        ours = [*KCACHE, "run", "--frozen", "--strict", "--"]
        started = [*ours, sys.executable, "-c", THEN_RUN, self.profile.compiler.path]
        run([*KCACHE, "run", "--", *started[len(ours) :], "true"], self.fresh(store))
        timed.append(f"STOPWATCH_CLIENT={libraries.path('client')}")
        inner = median([run([*started, *timed, *program], self.fresh(store)) for _ in range(3)])
        self.add(f"{name}: in the compilers", inner.inner, stock.inner, 10)
        whole = median([run([*ours, *program], self.fresh(store)) for _ in range(3)])
        self.add(f"{name}: as a whole", whole.wall, stock.wall, 6 if name == "compute" else 0)

    def cold(self, name):
        """Time a first run, and one with a recording. Each store is then checked by a rebuild."""
        program, recording = [sys.executable, HERE / f"programs/{name}.py"], self.folder / "r.jsonl"
        recording.unlink(missing_ok=True)
        run([*KCACHE, "run", "--record", recording, "--", *program], self.fresh())

        def ours(*flags):
            cost = run([*KCACHE, "run", *flags, "--", *program], env := self.fresh())
            run([*KCACHE, "verify", "--rebuild"], env)
            return cost

        measures = (lambda: run(program, self.fresh()), ours, lambda: ours("--warm", recording))
        stock, first, ahead = in_turns(3, *measures)
        self.add(f"{name}: the first run", first.wall, stock.wall, 1)
        self.add(f"{name}: run --warm", ahead.wall, stock.wall, 3)

    def import_torch(self):
        command = [*KCACHE, "run", "--", sys.executable, "-c", "import torch"]
        settings = [self.fresh() | {"KCACHE_CLIENTS": each} for each in ("all", "cupy")]
        times = [[run(command, env).wall for env in settings] for _ in range(15)]
        self.add("import torch", *map(statistics.median, zip(*times, strict=True)), 1 / 1.02)

    def miss(self):
        for name, (header, body, count) in MISSES.items():
            source = f"#include <{header}>\n" * bool(header)
            source += f"__global__ void k(float* x) {{ int i = threadIdx.x; {body}; }}"
            call = f"compile_it({source!r}, f'-DSOME={{n}}', *sys.argv[2:])"
            code = f"times = [{call} for n in range({count})]"
            code = f"{NVRTC}\n{code}\nprint(f'{{sum(times) / len(times):f}}', file=sys.stderr)"
            folders = [f"-I{folder}" for folder in self.profile.folders]
            bare = [sys.executable, "-c", code, self.profile.compiler.path, *folders]
            commands = ([*KCACHE, "run", "--", *bare], bare)
            env = {"CUDA_CACHE_DISABLE": 1}
            times = [[run(each, self.fresh() | env).inner for each in commands] for _ in range(3)]
            self.add(f"a miss: {name}", *map(statistics.median, zip(*times, strict=True)), 1 / 1.2)

    def link(self):
        """Time a link, including the start of the proxy and, for a miss, of the service."""
        bare = [sys.executable, "-c", LINK, registry.find("nvjitlink").compiler.path]
        ours, times = [*KCACHE, "run", "--", *bare], []
        for _ in range(3):
            env = self.fresh() | {"CUDA_CACHE_DISABLE": 1}
            times.append([run(each, env).inner for each in (bare, ours, ours)])
        peer, missed, stored = map(statistics.median, zip(*times, strict=True))
        self.add("300 PTX inputs: stored", stored, peer, 5)
        self.add("300 PTX inputs: a miss", missed, peer, 0.9)


def main():
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder)
        others = {"import": bench.import_torch, "miss": bench.miss, "link": bench.link}
        others |= {f"cold-{name}": partial(bench.cold, name) for name in ("compute", "special")}
        for row in sys.argv[1:] or [*PROGRAMS, *others]:
            others[row]() if row in others else bench.program(row)
    return not all(bench.rows)


if __name__ == "__main__":
    sys.exit(main())
