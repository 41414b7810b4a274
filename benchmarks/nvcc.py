"""The nvcc backend against stock CuPy: a cold `warm`, and a start with everything cached.

python benchmarks/nvcc.py [KERNELS]

It needs a GPU, and exits 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

from measure import KCACHE, median, run

from kcache.util import driver

PROGRAM = """
import sys, cupy
for n in range(int(sys.argv[1])):
    source = f'''extern "C" __global__ void k{n}(float* x, int size) {{
        for (int i = threadIdx.x; i < size; i += blockDim.x) x[i] = sinf(x[i]) * {n} + expf(x[i]);
    }}'''
    cupy.RawKernel(source, f"k{n}", backend="nvcc").compile()
"""


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 32
    program = [sys.executable, "-c", PROGRAM, count]
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "app.jsonl")

        def caches(name):
            names = ("KCACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
            return {variable: Path(folder, f"{name}-{variable}") for variable in names}

        stock, no_kernels = run(program, caches("stock")), run([*program[:-1], 0], caches("stock"))
        run([*KCACHE, "run", "--record", recording, "--", *program], caches("recorded"))
        warming = [*KCACHE, "warm", recording, f"--arch={driver.gpus()[0].capability}"]
        warm = median([run(warming, caches(n)) for n in range(5)])
        ours = [*KCACHE, "run", "--frozen", "--", *program]
        pairs = [(run(ours, caches(0)), run(program, caches("stock"))) for _ in range(5)]
        full, stock_full = map(median, zip(*pairs, strict=True))
    rows = [
        (f"Cold warm of {count} kernels", warm.wall, stock.wall - no_kernels.wall, 8),
        ("Start with a full store", full.wall, stock_full.wall, 1),
    ]
    for name, seconds, peer, target in rows:
        print(f"{name:<28}{seconds:6.2f} s against {peer:6.2f} s: {peer / seconds:5.2f} ({target})")
    return any(peer / seconds < target for _, seconds, peer, target in rows)


if __name__ == "__main__":
    sys.exit(main())
