"""How long it takes to inspect a journal of many misses. Needs CuPy, but no GPU.

python benchmarks/journal.py [MISSES]
"""

import sys
import tempfile
from pathlib import Path

from measure import KCACHE, run

PROGRAM = """
import sys, kcache
from cupy.cuda import compiler
for number in range(*map(int, sys.argv[1:])):
    source = f"#define N {number}\\n" + "// A line of a generated kernel's length.\\n" * 40
    source += 'extern "C" __global__ void fill(int* x) { *x = N; }'
    try:
        compiler._NVRTCProgram(source, "", method="cubin").compile(("-arch=sm_90",))
    except kcache.FrozenMissError:
        pass
"""


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    with tempfile.TemporaryDirectory() as store:
        program, env = ["--", sys.executable, "-c", PROGRAM], {"KCACHE_DIR": store}
        run([*KCACHE, "run", *program, -20, 0], env)
        missing = run([*KCACHE, "run", "--frozen", *program, 0, count], env)
        size = Path(store, "v1/misses.jsonl").stat().st_size
        print(f"{count:,} frozen misses: {missing.wall:.1f} s, {size / 2**20:.0f} MiB of journal")
        for command in ("inspect --misses", "inspect --misses --json", "prune"):
            cost = run([*KCACHE, *command.split()], env)
            print(f"{command:<26}{cost.wall:6.2f} s{cost.megabytes:6.0f} MB")


if __name__ == "__main__":
    main()
