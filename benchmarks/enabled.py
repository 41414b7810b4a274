"""What `kcache enable` costs a Python that imports no client, and what `kcache run` costs.

    python benchmarks/enabled.py

It enables and disables this environment in turn, and leaves it as it was. Needs no GPU. Exits 1 if
an enabled start takes 2 ms longer, or `kcache run -- true` takes 5 ms.
"""

import subprocess
import sys
import time
from statistics import median

from measure import KCACHE

from kcache.run import enabling

PROGRAMS = ("pass", "import platformdirs", "import ctypes")  # the last loads the C library
PAIRS, MOST_MILLISECONDS, MOST_FOR_RUN = 150, 2, 5


def timed(command):
    started = time.perf_counter()
    subprocess.run(command, check=True)
    return 1000 * (time.perf_counter() - started)


def milliseconds(switch, program):
    switch()
    return timed([sys.executable, "-c", program])


def main():
    restore, costs = enabling.enable if enabling.is_enabled() else enabling.disable, []
    try:
        for program in PROGRAMS:
            switches = (enabling.disable, enabling.enable)
            pairs = [[milliseconds(each, program) for each in switches] for _ in range(PAIRS)]
            costs.append(median(on - off for off, on in pairs))
            print(f"{program:<24}{median(off for off, _ in pairs):6.1f} ms {costs[-1]:+.2f} ms")
    finally:
        restore()
    commands = (["true"], [*KCACHE, "run", "--", "true"])
    turns = [list(map(timed, commands)) for _ in range(PAIRS)]
    bare, wrapped = map(median, zip(*turns, strict=True))
    print(f"{'kcache run -- true':<24}{bare:6.1f} ms {wrapped - bare:+.2f} ms")
    sys.exit(max(costs) >= MOST_MILLISECONDS or wrapped >= MOST_FOR_RUN)


if __name__ == "__main__":
    main()
