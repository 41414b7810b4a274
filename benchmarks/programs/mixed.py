"""CuPy, PyTorch and cuda.compute on the same data."""

import cupy
import numpy
import torch
from cuda import compute

x = torch.special.i0e(torch.linspace(0, 1, 1000).cuda())
y = cupy.sqrt(cupy.from_dlpack(x)) + 1
total = cupy.empty(1, "float32")
start = numpy.zeros(1, "float32")
compute.reduce_into(d_in=y, d_out=total, num_items=1000, op=compute.OpKind.PLUS, h_init=start)
print(total.get(), y.max().get())
