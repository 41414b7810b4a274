"""The gated delta rule of fla-core. It tunes each of its Triton kernels.

Its last word on stderr is the time of that first step.
"""

import hashlib
import sys
import time

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

torch.manual_seed(0)
query, key, value = (torch.randn(2, 512, 4, 128, device="cuda").bfloat16() for _ in range(3))
key = torch.nn.functional.normalize(key, dim=-1)
gate = torch.nn.functional.logsigmoid(torch.randn(2, 512, 4, device="cuda"))
beta = torch.rand(2, 512, 4, device="cuda").bfloat16()
started = time.perf_counter()
for tensor in chunk_gated_delta_rule(query, key, value, gate, beta, output_final_state=True):
    values = tensor.float().cpu()
    print(f"{values.norm().item():.5g}", hashlib.sha256(values.numpy().tobytes()).hexdigest()[:12])
print(time.perf_counter() - started, file=sys.stderr)
