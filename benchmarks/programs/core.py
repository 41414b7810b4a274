"""cuda.core: three kernels that use CUB."""

import os

import cupy
import numpy
from cuda import core, pathfinder

CCCL = f"{os.path.dirname(cupy.__file__)}/_core/include/cupy/_cccl"
FOLDERS = [f"{CCCL}/{name}" for name in ("cub", "thrust", "libcudacxx")]
FOLDERS.append(pathfinder.find_nvidia_header_directory("cudart"))
BODIES = {
    "reduce": "cub::BlockReduce<int, 128>().Sum(x[0])",
    "scan": "(cub::BlockScan<int, 128>().InclusiveSum(x[0], x[0]), x[0])",
    "radix_sort": "(cub::BlockRadixSort<int, 128, 1>().SortDescending(x), x[0])",
}

device = core.Device()
device.set_current()
for name, body in BODIES.items():
    source = f"""#include <cub/block/block_{name}.cuh>
    extern "C" __global__ void {name}(int* data) {{
        int x[1] = {{data[threadIdx.x]}};
        data[threadIdx.x] = {body};
    }}"""
    options = core.ProgramOptions(std="c++17", arch=f"sm_{device.arch}", include_path=FOLDERS)
    kernel = core.Program(source, "c++", options).compile("cubin").get_kernel(name)
    data = cupy.asarray(numpy.arange(1, 129, dtype="int32"))
    core.launch(device.default_stream, core.LaunchConfig(grid=1, block=128), kernel, data.data.ptr)
    print(name, data.get()[0])
