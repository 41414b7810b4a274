"""PyTorch: twelve special functions, which it compiles with NVRTC."""

import torch

NAMES = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 log_ndtr ndtri
spherical_bessel_j0"""

x = torch.linspace(0.1, 0.9, 64).cuda()
for name in NAMES.split():
    print(name, getattr(torch.special, name)(x).cpu()[::21].tolist())
