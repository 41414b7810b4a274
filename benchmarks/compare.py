"""Time kcache beside its peers, from cold caches, and print medians and ratios.

    python benchmarks/compare.py [SCRIPT.py | RECORDING.jsonl]

A script needs a GPU. With no argument it takes workload.py, or with no GPU, generated kernels.
"""

import argparse
import compileall
import itertools
import json
import os
import pickle
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import chart
from measure import KCACHE, median, run

import kcache
from kcache.clients.cupy import client
from kcache.inputs import settings, sources
from kcache.support import driver

HERE = Path(__file__).resolve().parent
PEER = [sys.executable, HERE / "peers.py"]
CORES = len(os.sched_getaffinity(0))
THIS_TREE = Path(kcache.__file__).resolve().parent.parent
BASELINE = " (baseline)"
RANKS = 16
HIT_REPEATS = 5  # times as many runs, since these differ by less than one run does from the next


class Ratio(NamedTuple):
    """The peer's cost over kcache's. Each is a measurement's name and one of its fields."""

    label: str
    ours: tuple[str, str]
    peer: tuple[str, str]
    target: float | None = None
    times: int = 1  # how often the peer would have to run
    cores: int = 1  # the fewest for which the target holds


RATIOS = [
    Ratio("Cold warm, CPU time", ("warm", "cpu"), ("plain NVRTC", "cpu"), 1.5),
    Ratio("Cold warm, 2 cores", ("warm, 2 cores", "wall"), ("plain NVRTC", "wall"), 2.6, cores=2),
    Ratio("Cold warm", ("warm", "wall"), ("CuPy, cold", "inner"), 12, cores=16),
    Ratio("Cold warm", ("warm", "wall"), ("plain NVRTC", "wall")),
    Ratio("Cold warm", ("warm", "wall"), ("process pool", "wall")),
    Ratio("Three targets", ("warm, three targets", "wall"), ("CuPy, cold", "inner"), 20, 3, 16),
    Ratio("Second warm", ("second warm", "wall"), ("plain NVRTC", "wall")),
    Ratio("Warm from the remote", ("warm, remote", "wall"), ("plain NVRTC", "wall")),
    Ratio("First run", ("run, cold", "wall"), ("CuPy with PCH, cold", "wall"), 1),
    Ratio("First run", ("run, cold", "wall"), ("CuPy, cold", "wall")),
    Ratio("16 ranks, CPU time", ("run, 16 ranks", "cpu"), ("CuPy, 16 ranks", "cpu"), 8),
    Ratio("Hits, compile path", ("run, full", "inner"), ("CuPy, full", "inner"), 1),
    Ratio("Hits, compile path", ("run, full", "inner"), ("cuda.core, full", "inner")),
    Ratio("Hits, compile path", ("run, full", "inner"), ("from memory", "inner")),
    Ratio("Hits, whole process", ("run, full", "wall"), ("CuPy, full", "wall"), 1 / 1.05),
]

OURS = {ratio.ours[0] for ratio in RATIOS} | {"repeated load"}


def generated_recording(path):
    """Small kernels over CuPy's headers, which is what most of a CuPy program's are."""
    head = "#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n#include <cupy/atomics.cuh>\n"
    lines = [{"format": "kcache-recording", "version": 1}]
    for kind, function, rank in itertools.product(
        ["float", "double"], ["sin", "exp", "log1p", "erf", "tanh", "cbrt", "rint"], [1, 2, 3, 4]
    ):
        source = f"""{head}
            extern "C" __global__ void map(CArray<{kind}, {rank}> x, CIndexer<{rank}> at) {{
                CUPY_FOR(i, at.size()) {{ at.set(i); x[at.get()] = {function}(x[at.get()]); }}
            }}"""
        options = ["--std=c++17", "--ftz=true", "--device-as-default-execution-space"]
        lines.append({"name": "map", "source": source, "options": options, "cupy_headers": True})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


class Benchmark:
    def __init__(self, folder, arguments):
        self.folder, self.arguments = folder, arguments
        self.results = {}
        self._numbers = itertools.count()
        self._tree = THIS_TREE  # whose kcache is being measured

    def caches(self, name=None):
        """Every cache that could help, the driver's too: new ones, unless they are named."""
        root = self.folder / (name or f"cold-{next(self._numbers)}")
        root = root if self._tree == THIS_TREE else root / "baseline"
        names = ("KCACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        path = os.pathsep.join(filter(None, [str(self._tree), os.environ.get("PYTHONPATH")]))
        others = {"KCACHE_REMOTE": "", "KCACHE_LAYERS": "", "PYTHONPATH": path}
        return {name: root / name for name in names} | others

    def in_baseline(self, measure):
        def measure_there(turn):
            self._tree = self.arguments.baseline
            try:
                return measure(turn)
            finally:
                self._tree = THIS_TREE

        return measure_there

    def time(self, *contenders, repeats=1):
        """Each is a name and a function. They take turns, so that drift hits them all alike."""
        if self.arguments.baseline:
            ours = [(name, measure) for name, measure in contenders if name in OURS]
            contenders += tuple((name + BASELINE, self.in_baseline(each)) for name, each in ours)
        costs = {name: [] for name, _ in contenders if re.search(self.arguments.only, name)}
        seconds = self.arguments.seconds * repeats
        for _ in range(self.arguments.repeat * repeats):
            for name, measure in contenders:
                if name in costs and sum(cost.wall for cost in costs[name]) < seconds:
                    costs[name].append(measure(len(costs[name])))
        for name, each in costs.items():
            cost = self.results[name] = median(each)
            inner = f"{cost.inner:10.6f} s inside" if cost.inner > 0 else ""
            print(
                f"{name:<32}{cost.wall:8.3f} s {cost.cpu:8.2f} s CPU  n={len(each):<2}{inner}",
                flush=True,
            )

    def compiling(self, recording, arch):
        warm, kernels = [*KCACHE, "warm", recording, "-q", "--arch"], self.folder / "kernels.pickle"
        with kcache.Cache(self.caches("full")["KCACHE_DIR"], remote="", layers=()) as cache:
            outcomes = cache.warm(recording, arch=arch)
            jobs = sources.items(settings.load(), client.CupyClient().profile, [recording], arch)
        plain = [
            (request.source, [*(f"-I{d}" for d in site.search), *request.options, f"-arch={arch}"],
             request.name_expressions, outcome.binary)
            for ((request, site, *_), _), outcome in zip(jobs, outcomes, strict=True)
            if request.emit == "cubin"
        ]  # fmt: skip
        kernels.write_bytes(pickle.dumps(plain))
        profile = client.find()
        versions = f"{profile.compiler.name}, CuPy {profile.version}"
        print(f"{len(jobs)} kernels, {arch}, {CORES} cores, {versions}\n")
        if self.arguments.baseline:
            self.in_baseline(lambda _: run([*warm, arch], self.caches("full")))(0)
        self.time(
            ("plain NVRTC", lambda _: run([*PEER, "plain", kernels], self.caches())),
            ("process pool", lambda _: run([*PEER, "pool", kernels], self.caches())),
            ("warm", lambda _: run([*warm, arch], self.caches())),
            ("warm, 2 cores", lambda _: run([*warm, arch], self.caches(), cores=2)),
            ("warm, three targets", lambda _: run([*warm, "80,86,90"], self.caches())),
            ("second warm", lambda _: run([*warm, arch], self.caches("full"))),
        )
        if self.arguments.remote:
            remote = {"KCACHE_REMOTE": self.arguments.remote}
            run([*KCACHE, "push"], self.caches("full") | remote)
            self.time(("warm, remote", lambda _: run([*warm, arch], self.caches() | remote)))
        return kernels

    def running(self, script):
        stock = [*PEER, "program", script]
        ours, pch = [*KCACHE, "run", "--", *stock], {"CUPY_NVRTC_USE_PCH": 1}
        self.time(
            ("CuPy, cold", lambda turn: run(stock, self.caches(None if turn else "stock"))),
            ("CuPy with PCH, cold", lambda _: run(stock, self.caches() | pch)),
            ("run, cold", lambda _: run(ours, self.caches())),
            ("CuPy, 16 ranks", lambda _: run(stock, self.caches(), copies=RANKS)),
            ("run, 16 ranks", lambda _: run(ours, self.caches(), copies=RANKS)),
        )
        if re.search(self.arguments.only, "CuPy, full"):
            run(stock, self.caches("stock"))
        self.time(
            ("CuPy, full", lambda _: run(stock, self.caches("stock"))),
            ("run, full", lambda _: run(ours, self.caches("full"))),
            repeats=HIT_REPEATS,
        )

    def loading(self, kernels):
        core = [*PEER, "cuda_core", kernels, self.folder / "cuda-core"]
        self.time(
            ("from memory", lambda _: run([*PEER, "floor", kernels])),
            ("repeated load", lambda _: run([*PEER, "repeated_load"], self.caches("load"))),
        )
        try:
            if re.search(self.arguments.only, "cuda.core, full"):
                run(core)
            self.time(("cuda.core, full", lambda _: run(core)))
        except RuntimeError as error:
            print(f"cuda.core's program cache was not measured: {str(error).splitlines()[-1]}")

    def print_ratios(self):
        print(f"\n{'':<22}{'kcache':>10}{'peer':>10}{'ratio':>8}{'target':>8}")
        for label, (ours, our_field), (peer, peer_field), target, times, cores in RATIOS:
            if ours in self.results and peer in self.results:
                mine = getattr(self.results[ours], our_field)
                theirs = times * getattr(self.results[peer], peer_field)
                verdict = ""
                if target and cores <= CORES:
                    verdict = f"{target:7.2f}x {'met' if theirs / mine >= target else 'MISSED'}"
                print(
                    f"{label:<22}{mine:8.3f} s{theirs:8.3f} s{theirs / mine:7.2f}x{verdict:<16}"
                    f"{f'{times} x ' if times > 1 else ''}{peer}"
                )

    def print_changes(self):
        print(f"\n{'':<32}{'now':>13}{'baseline':>13}{'change':>9}")
        for name, field in dict.fromkeys([*(r.ours for r in RATIOS), ("repeated load", "inner")]):
            if name + BASELINE in self.results:
                now, then = (getattr(self.results[n], field) for n in (name, name + BASELINE))
                verdict = "" if now / then <= 1.05 else " WORSE"
                label = f"{name}: {field}"
                print(f"{label:<32}{now:11.6f} s{then:11.6f} s{now / then - 1:+9.1%}{verdict}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("subject", nargs="?", type=lambda path: Path(path).resolve())
    parser.add_argument("--repeat", type=int, default=5, help="runs of each measurement")
    parser.add_argument("--seconds", type=float, default=120, help="stop repeating one after this")
    parser.add_argument("--only", default="", help="a pattern for the measurements to take")
    parser.add_argument("--remote", help="also push to this remote, and time a warm from it")
    parser.add_argument("--chart", type=Path, help="draw the cold times into this SVG file")
    parser.add_argument(
        "--baseline",
        type=lambda path: Path(path).resolve(),
        help="a checkout of another release, to measure beside this one",
    )
    arguments = parser.parse_args()
    for tree in filter(None, [THIS_TREE, arguments.baseline]):
        compileall.compile_dir(tree / "kcache", quiet=2)  # as an installer has done for the peers
    gpus = driver.gpus()
    subject = arguments.subject or (HERE / "workload.py" if gpus else None)
    script = subject if subject and subject.suffix == ".py" else None
    if script and not gpus:
        parser.error("a script needs a GPU; give its recording")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments)
        recording = subject if subject and not script else Path(folder, "kernels.jsonl")
        if script:
            record = [*KCACHE, "run", "--record", recording, "--", sys.executable, script]
            run(record, benchmark.caches("full"))
        elif not subject:
            generated_recording(recording)
        print(gpus[0].name if gpus else "No GPU: only compiling is measured")
        kernels = benchmark.compiling(recording, f"sm_{gpus[0].capability if gpus else 90}")
        if script:
            benchmark.running(script)
        if gpus:
            benchmark.loading(kernels)
        benchmark.print_ratios()
        if arguments.baseline:
            benchmark.print_changes()
        if arguments.chart:
            arguments.chart.write_text(chart.bars(benchmark.results))


if __name__ == "__main__":
    main()
