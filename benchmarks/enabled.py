"""What `kcache enable` costs a Python that imports no client.

    python benchmarks/enabled.py

It enables and disables this environment in turn, and leaves it as it was. Needs no GPU. Exits 1 if
a start takes 2 ms longer.
"""

import subprocess
import sys
import time
from statistics import median

from kcache.run import enabling

PROGRAMS = ("pass", "import platformdirs", "import ctypes")  # the last loads the C library
PAIRS, MOST_MILLISECONDS = 150, 2


def milliseconds(switch, program):
    switch()
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return 1000 * (time.perf_counter() - started)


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
    sys.exit(max(costs) >= MOST_MILLISECONDS)


if __name__ == "__main__":
    main()
