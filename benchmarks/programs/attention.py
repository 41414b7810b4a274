"""cuDNN's attention, which makes its programs through a private entry point of NVRTC."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(1)
query, key, value = (torch.randn(2, 4, 256, 64).half().cuda() for _ in range(3))
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    print(torch.nn.functional.scaled_dot_product_attention(query, key, value).cpu()[0, 0, 0, :4])
