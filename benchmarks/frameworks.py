"""Time Triton, torch.compile and JAX on a new node with their release, beside their own caches.

    python benchmarks/frameworks.py [ROW]... [--repeat N]

The rows are triton, ranks, fla, fla-cold, inductor, llama, vit, jax and import. They need a GPU,
and packages with compiled bytecode. Each run has a new home and temporary folder, unless its row
says that a folder is kept or that it is a restart. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import sys
import tempfile
from itertools import count
from pathlib import Path

from measure import KCACHE, in_turns, run

from kcache.util import driver

PROGRAMS = Path(__file__).resolve().parent / "programs"
RANKS = 8
WARM_REPEATS = 5  # times as many runs for a start that differs little from its peer


class Benchmark:
    def __init__(self, folder, repeat):
        self._folder, self._repeat, self._numbers = folder, repeat, count()
        self.is_all_met = True

    def node(self):
        """Return the variables of a machine on which nothing has run."""
        home = self._folder / str(next(self._numbers))
        (home / "tmp").mkdir(parents=True)
        places = {"HOME": home, "TMPDIR": home / "tmp", "XDG_CACHE_HOME": home / ".cache"}
        return places | {"KCACHE_DIR": home / "store", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def with_release(self, program):
        """Record, pin and export a program. Return a function that deploys it and times it."""
        ci = self.node()
        recording, bundle = ci["HOME"] / "app.jsonl", ci["HOME"] / "v1.kcache"
        run([*KCACHE, "run", "--record", recording, "--", *program], ci)
        run([*KCACHE, "warm", recording, "--strict", "--pin=v1"], ci)
        run([*KCACHE, "export", bundle, "--pin=v1"], ci)

        def start(*flags, node=None):
            run([*KCACHE, "import", bundle, "--pin=v1"], node := node or self.node())
            return run([*KCACHE, "run", *flags, "--", *program], node)

        start("--audit", "--strict", "--allow=cudnn", "--allow=driver")
        return start

    def row(self, label, ours, peers, target):
        is_met = peers / ours >= target
        self.is_all_met &= is_met
        figures = f"{ours:8.3f} s{peers:8.3f} s{peers / ours:7.2f}x{target:7.2f}x"
        print(f"{label:<46}{figures}{'' if is_met else '  MISSED'}", flush=True)

    def triton(self):
        program, kept = [sys.executable, PROGRAMS / "tuned.py"], self.node()
        released = self.with_release(program)
        nodes = iter([kept, *(self.node() for _ in range(self._repeat))])
        cold, again, first, ours = in_turns(
            self._repeat,
            lambda: run(program, next(nodes)),
            lambda: run(program, kept),
            lambda: run([*KCACHE, "run", "--", *program], self.node()),
            released,
        )
        self.row("Triton with its release; stock, cold", ours.inner, cold.inner, 25)
        self.row("Triton with its release; stock, folder kept", ours.inner, again.inner, 4)
        self.row("Triton's first run; stock, cold", first.inner, cold.inner, 2)
        print(f"Whole processes: {ours.wall:.2f} s released, {first.wall:.2f} s first, ", end="")
        print(f"{cold.wall:.2f} s cold, {again.wall:.2f} s kept")

    def ranks(self):
        node = self.node()
        script = f'for n in $(seq {RANKS}); do "$@" & done; wait'
        launcher = ["sh", "-c", script, "sh", sys.executable, PROGRAMS / "tuned.py"]
        cost = run([*KCACHE, "run", "--", *launcher], node)
        journal = (node["KCACHE_DIR"] / "v1/misses.jsonl").read_text().splitlines()
        records = [x for x in map(json.loads, journal[1:]) if x.get("kind") != "tuning"]
        compiled = [x.get("artifact") or (x["source"], *x["options"]) for x in records]
        self.is_all_met &= len(compiled) == len(set(compiled))
        print(f"{RANKS} ranks, {cost.wall:.1f} s: {len(compiled)} compiles", end="")
        print(f" of {len(set(compiled))} kernels and launchers", flush=True)

    def fla(self):
        program, kept, node = [sys.executable, PROGRAMS / "delta_rule.py"], self.node(), self.node()
        kept["TRITON_CACHE_AUTOTUNING"] = 1
        released, _ = self.with_release(program), run(program, kept)
        released(node=node)
        by_hand, again = in_turns(
            WARM_REPEATS * self._repeat,
            lambda: run(program, kept),
            lambda: run([*KCACHE, "run", "--", *program], node),
        )
        (first,) = in_turns(self._repeat, released)
        self.row("fla with its release, restarted; folder kept", again.inner, by_hand.inner, 1)
        self.row("fla with its release; folder kept", first.inner, by_hand.inner, 1)
        print(f"Whole processes: {again.wall:.2f} s restarted, {first.wall:.2f} s new, ", end="")
        print(f"{by_hand.wall:.2f} s kept")

    def fla_cold(self):
        program = [sys.executable, PROGRAMS / "delta_rule.py"]
        ours, recording = [*KCACHE, "run", "--", *program], self._folder / "fla.jsonl"
        run([*KCACHE, "run", "--record", recording, "--", *program], self.node())
        warm = [*KCACHE, "warm", recording, f"--arch={driver.gpus()[0].capability}"]

        def warmed():
            run(warm, (node := self.node()) | {"CUDA_VISIBLE_DEVICES": ""})
            return run(ours, node)

        cold, first, tuning = in_turns(
            self._repeat, lambda: run(program, self.node()), lambda: run(ours, self.node()), warmed
        )
        self.row("fla's first run; stock, cold", first.inner, cold.inner, 2.5)
        self.row("fla after warm with no GPU; stock, cold", tuning.inner, cold.inner, 3.5)

    def _beside_a_kept_folder(self, label, script, kept, target=1 / 1.1, repeats=1):
        program = [sys.executable, PROGRAMS / script]
        released, cold = self.with_release(program), run(program, kept)
        by_hand, ours = in_turns(repeats * self._repeat, lambda: run(program, kept), released)
        self.row(f"{label} with its release; folder kept", ours.wall, by_hand.wall, target)
        print(f"{label}, stock and cold: {cold.wall:.2f} s")
        if not math.isnan(ours.inner):
            self.row(f"{label}'s first step alone", ours.inner, by_hand.inner, 1 / 1.1)

    def inductor(self):
        self._beside_a_kept_folder("torch.compile", "blocks.py", self.node())

    def llama(self):
        self._beside_a_kept_folder("Llama", "llama.py", self.node())

    def vit(self):
        self._beside_a_kept_folder("ViT", "vit.py", self.node())

    def jax(self):
        kept = self.node()
        kept["JAX_COMPILATION_CACHE_DIR"] = kept["HOME"] / "jax"
        kept["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = 0
        self._beside_a_kept_folder("JAX", "gradient.py", kept, 0.97, WARM_REPEATS)

    def importing(self):
        timed = "import sys, time; t = time.perf_counter(); import torch; "
        program = [sys.executable, "-c", timed + "print(time.perf_counter() - t, file=sys.stderr)"]
        node = self.node()
        stock, ours = in_turns(
            WARM_REPEATS * self._repeat,
            lambda: run(program, node),
            lambda: run([*KCACHE, "run", "--", *program], node),
        )
        self.row("import torch; stock", ours.inner, stock.inner, 1 / 1.02)


def main():
    rows = ["triton", "ranks", "fla", "fla-cold", "inductor", "llama", "vit", "jax", "import"]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("rows", nargs="*", default=rows)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(rows):
        parser.error(f"there is no row {min(unknown)!r}")
    print(f"{'':<46}{'kcache':>10}{'peer':>10}{'ratio':>8}{'target':>8}")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments.repeat)
        for name in arguments.rows:
            getattr(benchmark, "importing" if name == "import" else name.replace("-", "_"))()
    sys.exit(not benchmark.is_all_met)


if __name__ == "__main__":
    main()
