"""A tuned Triton matrix product and a softmax, for two types.

Its last word on stderr is the time after the imports, Triton's hashing of itself and CUDA's start.
"""

import sys
import time

import torch
import triton
import triton.language as tl
from triton.runtime.cache import triton_key

TILES = [(128, 128, 64), (128, 256, 64), (256, 128, 64), (128, 64, 32), (64, 128, 32), (64, 64, 64)]
CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, warps, stages)
    for rows, columns, depth in TILES
    for warps, stages in ((4, 2), (8, 3))
]


@triton.autotune(CONFIGS, key=["size"])
@triton.jit
def product(a, b, out, size, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, size, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * size + inner[None, :], (rows < size) & (inner[None, :] < size), 0)
        right = tl.load(b + inner[:, None] * size + columns, columns < size, 0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * size + columns, total, (rows < size) & (columns < size))


@triton.jit
def softmax(x, size, WIDTH: tl.constexpr):
    row = x + tl.program_id(0) * size + tl.arange(0, WIDTH)
    values = tl.load(row).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(row, powers / tl.sum(powers))


def main(size=1024):
    counted = torch.arange(size * size).reshape(size, size)
    # Small whole numbers, so that every tiling gives the very same sums.
    inputs = [(counted % 7 % 3 - 1).to(kind).cuda() for kind in (torch.float16, torch.float32)]
    triton_key()
    started = time.perf_counter()
    for a in inputs:
        out = torch.empty_like(a)
        product[lambda tile: (size // tile["ROWS"], size // tile["COLUMNS"])](a, a, out, size)
        softmax[size,](out, size, size)
        print(out[:2].cpu().max().item())
    print(time.perf_counter() - started, file=sys.stderr)


if __name__ == "__main__":
    main()
