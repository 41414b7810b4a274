"""Runs the example kernels with plain CuPy, and checks them against NumPy. Needs a GPU.

kcache warm examples/kcache.toml --arch native
kcache run --frozen -- python examples/app.py
"""

from pathlib import Path

import cupy as cp
import numpy as np

HERE = Path(__file__).resolve().parent


def module(name, *options, **arguments):
    code = (HERE / "kernels" / f"{name}.cu").read_text()
    return cp.RawModule(code=code, options=(f"-I{HERE / 'include'}", *options), **arguments)


x = np.random.default_rng(0).random(4096, dtype=np.float32)
src, n = cp.asarray(x), np.int32(x.size)

out = cp.asarray(x)
module("saxpy").get_function("saxpy")((8,), (128,), (np.float32(2), src, out, n))
np.testing.assert_allclose(out.get(), 3 * x, rtol=1e-6)

names = ["stencil<float, 2>", "stencil<double, 2>"]
module("stencil", name_expressions=names).get_function(names[0])((8,), (128,), (src, out, n))
means = np.convolve(np.pad(x, 2, "edge"), np.ones(5) / 5, "valid")
np.testing.assert_allclose(out.get(), means, rtol=1e-5)

module("row_sums", "-DBLOCK=128").get_function("row_sums")((4,), (128,), (src, out, np.int32(1024)))
np.testing.assert_allclose(out.get()[:4], x.reshape(4, -1).sum(axis=1), rtol=1e-5)

print("saxpy, stencil and row_sums agree with NumPy")
