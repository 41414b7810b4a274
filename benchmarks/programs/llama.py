"""A Llama of 8 layers from `transformers`, with random weights, generates under torch.compile.

Its last word on stderr is the time of that first step.
"""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, vocab_size=8000, **sizes))
model = model.to("cuda", torch.bfloat16).eval()
prompt = torch.arange(3, 19, device="cuda")[None]
started = time.perf_counter()
print(model.generate(prompt, max_new_tokens=8, do_sample=False, cache_implementation="static"))
print(time.perf_counter() - started, file=sys.stderr)
