"""A vision transformer of 6 layers from `timm` takes a training step under torch.compile.

Its last word on stderr is the time of that first step.
"""

import sys
import time

import timm
import torch

torch.manual_seed(0)
model = timm.create_model("vit_small_patch16_224", depth=6, num_classes=10).cuda()
images = torch.randn(8, 3, 224, 224, device="cuda")
started = time.perf_counter()
loss = torch.compile(model)(images).square().mean()
loss.backward()
print(f"{loss.item():.3f} {model.head.weight.grad.norm().item():.3f}")
print(time.perf_counter() - started, file=sys.stderr)
