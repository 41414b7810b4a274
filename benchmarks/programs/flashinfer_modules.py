"""Build FlashInfer's modules for one decode and one prefill, and print the seconds on stderr."""

import sys
import time

import torch
from flashinfer.jit import gen_single_decode_module, gen_single_prefill_module

HALVES = [torch.float16] * 3

started = time.perf_counter()
gen_single_decode_module(*HALVES, 128, 128, 0, False, False).build(verbose=False)
gen_single_prefill_module("fa2", *HALVES, 128, 128, 0, False, False, False).build(verbose=False)
print(time.perf_counter() - started, file=sys.stderr)
