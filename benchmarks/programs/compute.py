"""cuda.compute: a reduction and a scan, for three types."""

import cupy
import numpy
from cuda import compute

for kind in ("int32", "float32", "float64"):
    values = cupy.asarray(numpy.arange(1000, dtype=kind))
    total, sums = cupy.empty(1, kind), cupy.empty(1000, kind)
    common = {"d_in": values, "num_items": 1000, "op": compute.OpKind.PLUS}
    compute.reduce_into(d_out=total, h_init=numpy.zeros(1, kind), **common)
    compute.inclusive_scan(d_out=sums, init_value=numpy.zeros(1, kind), **common)
    print(kind, total.get(), sums.get()[::333])
