"""A PyTorch extension with one kernel. It prints the seconds of its first use on stderr."""

import sys
import time

import torch
from torch.utils.cpp_extension import load_inline

CUDA = """
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
torch::Tensor doubled(torch::Tensor x) { twice<<<1, x.numel()>>>(x.data_ptr<float>()); return x; }
"""
CPP = "torch::Tensor doubled(torch::Tensor x);\nint seven() { return 7; }"

x = torch.ones(4, device="cuda") if torch.cuda.is_available() else None
started = time.perf_counter()
module = load_inline("twice", CPP, CUDA, functions=["doubled", "seven"])
assert module.seven() == 7
assert x is None or module.doubled(x).tolist() == [2] * 4
print(time.perf_counter() - started, file=sys.stderr)
