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
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import chart
from measure import KCACHE, median, run

import kcache
from kcache import settings
from kcache.clients import registry
from kcache.inputs import sources
from kcache.run import enabling
from kcache.util import driver

HERE = Path(__file__).resolve().parent
PEER = [sys.executable, HERE / "peers.py"]
CORES = len(os.sched_getaffinity(0))
THIS_TREE = Path(kcache.__file__).resolve().parent.parent
BASELINE = " (baseline)"
CACHES = ("KCACHE_DIR", "XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
RANKS = 16
HIT_REPEATS = 5  # times as many runs for hits, whose differences are smaller than the noise


class Row(NamedTuple):
    """A situation. Ours and the peer's are each a measurement's name and one of its fields."""

    label: str
    ours: tuple[str, str]
    peer: tuple[str, str]
    target: float | None = None  # for the peer's cost over ours
    times: int = 1  # how often the peer would have to run
    cores: int = 1  # the fewest for which the target holds


STOCK, COMPILING, PLAIN = ("CuPy, cold", "wall"), ("CuPy, cold", "inner"), ("plain NVRTC", "wall")
FULL = ("CuPy, full", "wall")
FLAGS = {
    "frozen": ["--frozen"],
    "strict": ["--strict"],
    "report": ["--report", "report.json"],
    "frozen-strict": ["--frozen", "--strict"],
}
ROWS = {
    "cold": Row("Nothing at all: run", ("run, cold", "wall"), STOCK, 3, cores=16),
    "pch": Row("Nothing at all: run", ("run, cold", "wall"), ("CuPy with PCH, cold", "wall"), 1),
    "other": Row("After another program: run", ("run, after another", "wall"), STOCK, 3, cores=16),
    "target": Row("Known for another GPU: run", ("run, new GPU", "wall"), STOCK, 9, cores=16),
    "ahead": Row("Empty store: run --warm", ("run --warm", "wall"), STOCK, 11, cores=16),
    "full": Row("Full store: run", ("run, full", "wall"), FULL, 1),
    "enabled": Row("Full store: enabled", ("enabled, full", "wall"), FULL, 1),
    **{x: Row(f"Full store: run --{x}", (f"run --{x}", "wall"), FULL, 0.97) for x in FLAGS},
    "hits": Row("Full store: compile path", ("run, full", "inner"), ("CuPy, full", "inner"), 1),
    "core": Row("Full store: compile path", ("run, full", "inner"), ("cuda.core, full", "inner")),
    "floor": Row("Full store: compile path", ("run, full", "inner"), ("from memory", "inner")),
    "ranks": Row("16 ranks, CPU time", ("run, 16 ranks", "cpu"), ("CuPy, 16 ranks", "cpu"), 8),
    "warm": Row("Cold warm", ("warm", "wall"), STOCK, 14, cores=16),
    "pool": Row("Cold warm", ("warm", "wall"), ("process pool", "wall")),
    "kept": Row("Cold warm, headers kept", ("warm, kept", "wall"), COMPILING, 20, cores=16),
    "cpu": Row("Cold warm, CPU time", ("warm", "cpu"), ("plain NVRTC", "cpu"), 1.5),
    "two": Row("Cold warm, 2 cores", ("warm, 2 cores", "wall"), PLAIN, 2.6, cores=2),
    "three": Row("Cold warm, three targets", ("warm, three targets", "wall"), COMPILING, 20, 3, 16),
    "second": Row("Second warm", ("second warm", "wall"), PLAIN),
    "remote": Row("Warm from the remote", ("warm, remote", "wall"), PLAIN),
    "lone": Row("First build with CUB", ("build, cold", "wall"), ("plain CUB", "inner"), 0.9),
    "edit": Row(
        "Build with CUB after an edit", ("build, edited", "wall"), ("plain CUB", "inner"), 2
    ),
    "load": Row("A repeated load", ("repeated load", "inner"), ("from memory", "inner")),
}
for name, how in {"2": "2 cores", "16": "16 ranks"}.items():
    for short, situation in {"cold": "run, cold", "target": "run, new GPU"}.items():
        on, off = (f"{situation}, {how}{ending}" for ending in ("", ", no look-ahead"))
        ROWS[f"{short}-{name}"] = Row(f"{situation}, {how}", (on, "wall"), (off, "wall"), 1)

CUB = """#include <cub/block/block_reduce.cuh>
extern "C" __global__ void total(float* x) {
    __shared__ cub::BlockReduce<float, 128>::TempStorage shared;
    x[%d] = cub::BlockReduce<float, 128>(shared).Sum(x[threadIdx.x]);
}"""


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


for setting in ("KCACHE_REMOTE", "KCACHE_LAYERS"):
    os.environ.pop(setting, None)


class Benchmark:
    def __init__(self, folder, arguments):
        self.folder, self.arguments = folder, arguments
        self.results = {}
        self._rows = {name: ROWS[name] for name in arguments.rows}
        sides = [(row.ours, *[row.peer] * arguments.peers) for row in self._rows.values()]
        self._wanted = {name for side in sides for name, _ in side}
        self._compared = {row.ours[0] for row in self._rows.values() if arguments.baseline}
        self._numbers = itertools.count()
        self._tree = THIS_TREE  # whose kcache is being measured

    def caches(self, name=None):
        """Return variables that locate every cache, the driver's too. Unnamed caches are new."""
        root = self.folder / (name or f"cold-{next(self._numbers)}")
        root = root if self._tree == THIS_TREE else root / "baseline"
        path = os.pathsep.join(filter(None, [str(self._tree), os.environ.get("PYTHONPATH")]))
        others = {"PYTHONPATH": path} if self._tree != THIS_TREE else {}
        return {name: root / name for name in CACHES} | others

    def after(self, name, command, only=("KCACHE_DIR", "XDG_CACHE_HOME")):
        """Return new caches, with those in `only` copied from a single run of `command`."""
        earlier, caches = self.caches(name), self.caches()
        if not earlier["KCACHE_DIR"].exists():
            run(command, earlier)
        for cache in filter(lambda cache: earlier[cache].exists(), only):
            shutil.copytree(earlier[cache], caches[cache])
        return caches

    def checked(self, command, caches, **how):
        """Run the command, then delete its caches, as precompiled headers would fill the disk."""
        cost = run(command, caches, **how)
        if self.arguments.verify and caches["KCACHE_DIR"].exists():
            run([*KCACHE, "verify", "--rebuild"], caches)
        shutil.rmtree(caches["KCACHE_DIR"].parent, ignore_errors=True)
        return cost

    def in_baseline(self, measure):
        def measure_there(turn):
            self._tree = self.arguments.baseline
            try:
                return measure(turn)
            finally:
                self._tree = THIS_TREE

        return measure_there

    def time(self, *contenders, repeats=1):
        """Time each (name, function) pair. They take turns, so that drift affects all alike."""
        turns = {}
        for name, measure in contenders:
            if name in self._wanted:
                turns[name] = measure
                if name in self._compared:
                    turns[name + BASELINE] = self.in_baseline(measure)
        costs = {name: [] for name in turns}
        for _ in range(self.arguments.repeat * repeats):
            for name, measure in turns.items():
                if sum(cost.wall for cost in costs[name]) < self.arguments.seconds * repeats:
                    costs[name].append(measure(len(costs[name])))
        for name, each in costs.items():
            cost = self.results[name] = median(each)
            inner = f"{cost.inner:10.6f} s inside" if cost.inner > 0 else ""
            print(
                f"{name:<42}{cost.wall:8.3f} s {cost.cpu:8.2f} s CPU  n={len(each):<2}{inner}",
                flush=True,
            )

    def plain_calls(self, name, source, arch):
        """Write the NVRTC calls that kcache makes for `source` to a file, for the peers."""
        with kcache.Cache(self.caches("full")["KCACHE_DIR"], remote="", layers=()) as cache:
            outcomes = cache.warm(source, arch=arch)
        items = sources.items(settings.load(), registry.create().profile, [source], arch)
        plain = [
            (request.source, [*(f"-I{d}" for d in where.search), *request.options, f"-arch={arch}"],
             request.name_expressions, outcome.binary)
            for ((request, where, *_), _), outcome in zip(items, outcomes, strict=True)
            if request.emit == "cubin"
        ]  # fmt: skip
        (path := self.folder / f"{name}.pickle").write_bytes(pickle.dumps(plain))
        return path, len(items)

    def compiling(self, recording, arch):
        warm, cold = [*KCACHE, "warm", recording, "-q", "--arch"], self.checked
        kernels, count = self.plain_calls("kernels", recording, arch)
        profile = registry.find()
        print(f"{count} kernels, {arch}, {CORES} cores, {profile.compiler.name}", end="")
        print(f", CuPy {profile.version}\n")
        if self.arguments.baseline:
            self.in_baseline(lambda _: run([*warm, arch], self.caches("full")))(0)
        with_pch_folder = partial(self.after, "warmed", [*warm, arch], only=["XDG_CACHE_HOME"])
        self.time(
            ("plain NVRTC", lambda _: cold([*PEER, "plain", kernels], self.caches())),
            ("process pool", lambda _: cold([*PEER, "pool", kernels], self.caches())),
            ("warm", lambda _: cold([*warm, arch], self.caches())),
            ("warm, kept", lambda _: cold([*warm, arch], with_pch_folder())),
            ("warm, 2 cores", lambda _: cold([*warm, arch], self.caches(), cores=2)),
            ("warm, three targets", lambda _: cold([*warm, "80,86,90"], self.caches())),
            ("second warm", lambda _: run([*warm, arch], self.caches("full"))),
        )
        if self.arguments.remote:
            remote = {"KCACHE_REMOTE": self.arguments.remote}
            run([*KCACHE, "push"], self.caches("full") | remote)
            self.time(("warm, remote", lambda _: cold([*warm, arch], self.caches() | remote)))
        return kernels

    def editing(self, arch):
        def build(edit):
            (path := self.folder / f"total-{edit}.cu").write_text(CUB % edit)
            return [*KCACHE, "build", path, "-q", "--arch", arch]

        if "plain CUB" in self._wanted:
            call, _ = self.plain_calls("cub", kcache.Kernel(CUB % 0), arch)
        self.time(
            ("plain CUB", lambda _: self.checked([*PEER, "plain", call], self.caches())),
            ("build, cold", lambda _: self.checked(build(0), self.caches())),
            ("build, edited", lambda _: self.checked(build(1), self.after("built", build(0)))),
        )

    def running(self, script, recording, arch):
        stock, cold = [*PEER, "program", script], self.checked
        ours, pch = [*KCACHE, "run", "--", *stock], {"CUPY_NVRTC_USE_PCH": 1}
        other = [*ours[:-1], self.arguments.other]
        another_gpu = [
            *KCACHE,
            "warm",
            recording,
            "--arch",
            "sm_80" if arch != "sm_80" else "sm_90",
        ]
        starts = {"run, cold": self.caches, "run, new GPU": partial(self.after, "gpu", another_gpu)}

        def measure(start, env, **how):
            return lambda _: cold(ours, start() | env, **how)

        ways = {"2 cores": {"cores": 2}, "16 ranks": {"copies": RANKS}}
        switches = {"": {}, ", no look-ahead": {"KCACHE_LOOK_AHEAD": 0}}
        self.time(
            ("CuPy, cold", lambda turn: run(stock, self.caches(None if turn else "stock"))),
            ("CuPy with PCH, cold", lambda _: cold(stock, self.caches() | pch)),
            *((name, measure(start, {})) for name, start in starts.items()),
            ("run, after another", measure(partial(self.after, "other", other), {})),
            (
                "run --warm",
                lambda _: cold([*KCACHE, "run", "--warm", recording, *stock], self.caches()),
            ),
            ("CuPy, 16 ranks", lambda _: cold(stock, self.caches(), copies=RANKS)),
            ("run, 16 ranks", measure(self.caches, {}, copies=RANKS)),
            *(
                (f"{name}, {way}{ending}", measure(start, env, **how))
                for name, start in starts.items()
                for way, how in ways.items()
                for ending, env in switches.items()
            ),
        )
        if "CuPy, full" in self._wanted:
            run(stock, self.caches("stock"))
        self.time(
            ("CuPy, full", lambda _: run(stock, self.caches("stock"))),
            ("run, full", lambda _: run(ours, self.caches("full"))),
            ("enabled, full", lambda _: self.enabled(stock)),
            *((f"run --{name}", partial(self.with_flags, name, stock)) for name in FLAGS),
            repeats=HIT_REPEATS,
        )

    def enabled(self, command):
        enabling.enable()
        try:
            return run(command, self.caches("full"))
        finally:
            enabling.disable()

    def with_flags(self, name, command, _turn):
        flags = [self.folder / word if word.endswith(".json") else word for word in FLAGS[name]]
        return run([*KCACHE, "run", *flags, "--", *command], self.caches("full"))

    def loading(self, kernels):
        core = [*PEER, "cuda_core", kernels, self.folder / "cuda-core"]
        self.time(
            ("from memory", lambda _: run([*PEER, "floor", kernels])),
            ("repeated load", lambda _: run([*PEER, "repeated_load"], self.caches("load"))),
        )
        try:
            if "cuda.core, full" in self._wanted:
                run(core)
            self.time(("cuda.core, full", lambda _: run(core)))
        except RuntimeError as error:
            print(f"cuda.core's program cache was not measured: {str(error).splitlines()[-1]}")

    def print_ratios(self):
        print(f"\n{'':<30}{'kcache':>10}{'peer':>10}{'ratio':>8}{'target':>8}")
        for label, (ours, our_field), (peer, field), target, times, cores in self._rows.values():
            if ours in self.results and peer in self.results and ours != "repeated load":
                mine = getattr(self.results[ours], our_field)
                theirs = times * getattr(self.results[peer], field)
                verdict = ""
                if target and cores <= CORES:
                    verdict = f"{target:7.2f}x {'met' if theirs / mine >= target else 'MISSED'}"
                print(
                    f"{label:<30}{mine:8.3f} s{theirs:8.3f} s{theirs / mine:7.2f}x{verdict:<16}"
                    f"{f'{times} x ' if times > 1 else ''}{peer}"
                )

    def print_changes(self):
        print(f"\n{'':<32}{'now':>13}{'baseline':>13}{'change':>9}")
        for name, field in dict.fromkeys(row.ours for row in self._rows.values()):
            if name + BASELINE in self.results:
                now, then = (getattr(self.results[n], field) for n in (name, name + BASELINE))
                verdict = "" if now / then <= 1.05 else " WORSE"
                label = f"{name}: {field}"
                print(f"{label:<32}{now:11.6f} s{then:11.6f} s{now / then - 1:+9.1%}{verdict}")


def resolved(path):
    return Path(path).resolve()


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("subject", nargs="?", type=resolved)
    parser.add_argument("--rows", type=lambda names: names.split(","), help=", ".join(ROWS))
    parser.add_argument("--repeat", type=int, default=5, help="runs of each measurement")
    parser.add_argument("--seconds", type=float, default=120, help="stop repeating one after this")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time kcache alone")
    parser.add_argument("--other", type=resolved, help="the script for the row `other`")
    parser.add_argument("--remote", help="for the row `remote`: push here, and warm from it")
    parser.add_argument("--verify", action="store_true", help="`verify --rebuild` each cold store")
    parser.add_argument("--chart", type=Path, help="draw the cold times into this SVG file")
    parser.add_argument("--baseline", type=resolved, help="another checkout, to measure beside")
    arguments = parser.parse_args()
    arguments.rows = arguments.rows or [name for name in ROWS if name != "other" or arguments.other]
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}")
    if "other" in arguments.rows and not arguments.other:
        parser.error("the row `other` needs --other")
    return parser, arguments


def main():
    parser, arguments = parse_arguments()
    for tree in filter(None, [THIS_TREE, arguments.baseline]):
        compileall.compile_dir(tree / "kcache", quiet=2)  # as an installer has done for the peers
    if enabling.is_enabled():
        parser.error("the peers would use kcache too; run `kcache disable`")
    gpus = driver.gpus()
    subject = arguments.subject or (HERE / "workload.py" if gpus else None)
    script = subject if subject and subject.suffix == ".py" else None
    if script and not gpus:
        parser.error("a script needs a GPU; give its recording")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments)
        os.environ["XDG_CACHE_HOME"] = str(benchmark.caches("full")["XDG_CACHE_HOME"])
        recording = subject if subject and not script else Path(folder, "kernels.jsonl")
        arch = f"sm_{gpus[0].capability if gpus else 90}"
        if script:
            record = [*KCACHE, "run", "--record", recording, "--", sys.executable, script]
            run(record, benchmark.caches("full"))
        elif not subject:
            generated_recording(recording)
        print(gpus[0].name if gpus else "No GPU: only compiling is measured")
        kernels = benchmark.compiling(recording, arch)
        benchmark.editing(arch)
        if script:
            benchmark.running(script, recording, arch)
        if gpus:
            benchmark.loading(kernels)
        benchmark.print_ratios()
        if arguments.baseline:
            benchmark.print_changes()
        if arguments.chart:
            arguments.chart.write_text(chart.bars(benchmark.results))


if __name__ == "__main__":
    main()
