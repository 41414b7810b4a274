"""An ordinary CuPy program: it cleans the readings of many sensors, and looks for events."""

import cupy as cp

SENSORS, SAMPLES = 24, 2048


def readings(dtype):
    time = cp.linspace(0, 60, SAMPLES, dtype=dtype)
    rates = cp.log2(cp.arange(2, SENSORS + 2, dtype=dtype))[:, None]
    signal = cp.sin(rates * time) + cp.cbrt(cp.sin(997 * time + rates)) / 5
    signal[:, ::97] = cp.nan
    return time, signal


def analyse(dtype):
    time, raw = readings(dtype)
    gaps = cp.isnan(raw)
    signal = cp.where(gaps, cp.nanmean(raw, axis=1, keepdims=True), raw)
    yield gaps.sum(), cp.nanmax(raw), signal.min(axis=1)[0]
    running = cp.cumsum(signal, axis=1)
    smooth = (running[:, 16:] - running[:, :-16]) / 16
    ordered = cp.sort(smooth, axis=1)
    spread = ordered[:, -100] - ordered[:, 100]
    yield spread.argmax(), ordered[:, 1016].mean(), smooth.std(axis=1)[0]
    events = cp.fabs(smooth) > 0.45 * spread[:, None]
    starts = cp.logical_xor(events[:, 1:], events[:, :-1])
    yield starts.any(axis=1).all(), time[cp.nonzero(starts[0])[0]].sum()
    power = cp.square(smooth).mean(axis=1)
    loudest = cp.argsort(-power)[:3]
    yield 10 * cp.log10(power[loudest])[0], cp.trunc(cp.degrees(cp.arctan(power)))[0]
    softened = cp.copysign(cp.arcsinh(cp.fmin(cp.fabs(smooth), 0.9)), smooth)
    gain = cp.reciprocal(cp.cosh(power)) * cp.exp2(cp.minimum(spread, 1))
    yield cp.logaddexp(softened[0], softened[1])[7], cp.rint(100 * cp.sinh(gain))[0]


for dtype in (cp.float32, cp.float64):
    print([round(float(value), 2) for values in analyse(dtype) for value in values])
