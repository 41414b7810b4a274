"""An ordinary CuPy program: a simulated portfolio's risk, with many reductions and scans."""

import cupy as cp
import cupyx.scipy.special as special

DAYS, ASSETS = 250, 48


def assess(dtype):
    waves = cp.arange(DAYS * ASSETS, dtype=dtype).reshape(DAYS, ASSETS)
    returns = special.ndtri(cp.modf(waves * 0.618)[0] * 0.98 + 0.01) / 100
    prices = cp.exp(cp.cumsum(returns, axis=0))
    weights = special.expit(cp.cos(waves[0]))
    weights /= weights.sum()
    value = (prices * weights).sum(axis=1)
    gains = cp.expm1(cp.diff(cp.log(value)))
    losses = cp.sort(-gains)
    yield losses[-12], losses[-12:].mean(), cp.maximum(gains, 0).max()
    yield returns.var(axis=0).argmin(), cp.ptp(prices, axis=0).min()
    yield cp.cumprod(1 + gains)[-1], cp.flatnonzero(gains < -0.001).size
    ranks = cp.argsort(prices[-1])
    yield weights[ranks[:5]].prod() ** 0.2, cp.searchsorted(losses, losses[::50])[2]
    yield cp.sign(gains).astype(cp.int32).cumsum()[-1], cp.isfinite(prices).all()
    yield cp.floor(cp.abs(gains) * 1e4).max(), cp.triu(returns[:ASSETS]).sum(axis=1)[0]
    calls = special.ndtr(cp.log1p(prices[-1]) / cp.sqrt(cp.square(weights) + 1))
    yield cp.clip(calls, 0.6, 0.7).std(), cp.hypot(gains, losses).argmax()
    yield cp.tanh(cp.rint(value * 100) / 100)[-1], cp.count_nonzero(cp.fmod(ranks, 3) == 1)
    yield cp.logical_and(gains > 0, losses >= 0).any(), cp.ceil(cp.arctan2(calls, weights))[0]


for dtype in (cp.float32, cp.float64):
    print([round(float(value), 2) for values in assess(dtype) for value in values])
