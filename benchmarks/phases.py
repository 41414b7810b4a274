"""Split a CuPy program's start with a full cache into phases, and show what kcache adds to each.

    python benchmarks/phases.py SCRIPT.py [REPEATS]

It needs a GPU. It fills both caches first, unless KCACHE_DIR and CUPY_CACHE_DIR name full ones.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from measure import KCACHE

# The program imports nothing of its own accord before CuPy, so that each import is in its phase.
PROGRAM = """
import sys, time
started = time.time()
from cupy.cuda import compiler
imported, real, kernels = time.time(), compiler._compile_module_with_cache, []
def timed(*args, **kwargs):
    before = time.time()
    module = real(*args, **kwargs)
    kernels.append(time.time() - before)
    return module
compiler._compile_module_with_cache = timed
import runpy
runpy.run_path(sys.argv.pop(), run_name="__main__")
print([started, imported, time.time(), kernels])
"""


def phases(command, env):
    launched = time.time()
    output = subprocess.check_output(command, env=env)
    ended = time.time()
    started, imported, finished, kernels = json.loads(output.splitlines()[-1])
    slowest = sorted(kernels[1:])[-5:]
    return {
        "Up to the program's first line": started - launched,
        "import cupy": imported - started,
        "The first kernel": kernels[0],
        "The 5 slowest other kernels": sum(slowest),
        "All other kernels": sum(kernels[1:]) - sum(slowest),
        "The rest of the program": finished - imported - sum(kernels),
        "Exit": ended - finished,
        "In all": ended - launched,
    }


def main(script, repeats=15):
    stock = [sys.executable, "-c", PROGRAM, script]
    commands = (stock, [*KCACHE, "run", "--", *stock], [*KCACHE, "run", "--frozen", "--", *stock])
    with tempfile.TemporaryDirectory() as folder:
        env = {name: f"{folder}/{name}" for name in ("KCACHE_DIR", "CUPY_CACHE_DIR")} | os.environ
        turns = [[phases(each, env) for each in commands] for _ in range(int(repeats) + 1)][1:]
    print(f"{'Medians, in ms':<32}{'stock':>8}{'run':>8}{'frozen':>8}")
    for name in turns[0][0]:
        peer = median(stock[name] for stock, *_ in turns)
        lost = (median(turn[n][name] - turn[0][name] for turn in turns) for n in (1, 2))
        print(f"{name:<32}{1000 * peer:8.0f}", *(f"{1000 * each:+7.0f}" for each in lost))


if __name__ == "__main__":
    main(*sys.argv[1:])
