"""An ordinary CuPy program: a particle simulation, and statistics of its results."""

import cupy as cp
import cupyx.scipy.ndimage as ndi

pull = cp.ElementwiseKernel("T x, T v, T dt", "T out", "out = v - dt * sin(x)", "pull")


@cp.fuse()
def energy(x, v):
    return v * v / 2 + 1 - cp.cos(x)


def simulate(dtype):
    x = cp.linspace(-3, 3, 64 * 64, dtype=dtype)
    v = cp.tanh(x[::-1]) / 4
    for _ in range(20):
        v = pull(x, v, dtype(0.05))
        x = cp.remainder(x + 0.05 * v + cp.pi, 2 * cp.pi) - cp.pi
    field = energy(x, v).reshape(64, 64)
    yield field.mean(), field.std(axis=1).max(), cp.median(field)
    yield cp.bincount(cp.digitize(v, cp.linspace(-2, 2, 9))).argmax(), (v > 0).sum()
    yield cp.diff(field, axis=0).min(), cp.cumprod(1 + field[0] / 100)[-1]
    yield ndi.uniform_filter(field, 5).sum(), ndi.maximum_filter(field, 3).sum()
    yield ndi.shift(field, 0.5, order=1).mean(), cp.roll(field, 3, 0).T.trace()
    yield (
        cp.sqrt(cp.square(x) + cp.square(v)).take(cp.arange(0, 99, 7)).sum(),
        cp.arctan2(v, x).ptp(),
    )


for dtype in (cp.float32, cp.float64):
    print([round(float(value), 2) for values in simulate(dtype) for value in values])
