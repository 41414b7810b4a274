"""Real libraries compile nothing on a new node that has their folder. None of this needs a GPU."""

import json
import sys
from pathlib import Path

import pytest
from servers import free_ports
from support import node, unwrapped

WARP = """
import warp as wp
from warp._src import build

def counted(original):
    return lambda *args, **kwargs: (print("compiling"), original(*args, **kwargs))[1]

build.build_cpu = counted(build.build_cpu)

@wp.kernel
def triple(x: wp.array(dtype=float)):
    x[wp.tid()] *= 3.0

x = wp.array([1.0, 2.0], dtype=float, device="cpu")
wp.launch(triple, 2, [x], device="cpu")
print("result", x.numpy())
"""
JAX = """
import subprocess, sys
if len(sys.argv) == 2:
    ranks = [subprocess.Popen([sys.executable, *sys.argv, str(n)]) for n in (0, 1)]
    sys.exit(max(rank.wait() for rank in ranks))
import jax, numpy
from jax._src import compiler
from jax.experimental import multihost_utils

def counted(original):
    return lambda *args, **kwargs: (print("compiling"), original(*args, **kwargs))[1]

compiler.backend_compile_and_load = counted(compiler.backend_compile_and_load)
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, rank := int(sys.argv[2]),
                           coordinator_bind_address=f"127.0.0.1:{sys.argv[1]}")
own = jax.jit(lambda x: x * 3 + rank)(numpy.ones(2, "f"))
gathered = multihost_utils.process_allgather(own).tolist()
sys.stdout.write(f"result {gathered}\\n")
"""

# vLLM's own compile path, with a small model: its wheel's kernels for real ones need a GPU.
VLLM = """
import os
os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_NO_USAGE_STATS": "1"}
import torch
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

@support_torch_compile
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 32), torch.nn.Linear(32, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(torch.nn.functional.silu(self.up(x)))

chosen = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, custom_ops=["none"], splitting_ops=[])
config = VllmConfig(compilation_config=chosen)
# The CPU platform has just turned off the mode that GPUs use.
config.compilation_config.mode = CompilationMode.VLLM_COMPILE
config.compilation_config.backend = "inductor"
config.compilation_config.compile_sizes = []
for name in vars(passes := config.compilation_config.pass_config):
    if name.startswith(("fuse_", "enable_")):  # which are for GPUs
        setattr(passes, name, False)
FixFunctionalizationPass.__call__ = lambda *_: None  # which names operators that need a GPU
torch.manual_seed(0)
with set_current_vllm_config(config), torch.inference_mode(), set_forward_context(None, config):
    model = Model(vllm_config=config)
    print("result", [round(model(torch.ones(rows, 8)).sum().item(), 4) for rows in (16, 3)])
if compilation_counter.num_graphs_seen or compilation_counter.num_inductor_compiles:
    print("compiling")
"""


def on_a_new_node(project, library, program, *arguments):
    """Record a program, ship it, and check that it gives stock's results with no compile."""
    project.write({"app.py": program})
    app = (sys.executable, "app.py")

    def machine(name):
        return node(name) | {"XDG_CACHE_HOME": f"{project.root}/{name}/.cache"}

    def results(result):
        return [line for line in result.stdout.splitlines() if line.startswith("result")]

    stock = project.run(*arguments, program=app, env=machine("stock"))
    assert "compiling" in stock.stdout and results(stock)
    audit = project.run("run", "--audit", *app, *arguments, env=machine("audit"), status=None)
    assert f"`--folder {library}" in unwrapped(audit.stderr)

    ci, new = machine("ci"), machine("new")
    project.run(
        "run", "--record=app.jsonl", f"--folder={library}", "--strict", *app, *arguments, env=ci
    )
    project.run("warm", "app.jsonl", "--strict", "--pin=v1", env=ci)
    project.run("export", "v1.kcache", "--pin=v1", env=ci)
    project.run("import", "v1.kcache", "--pin=v1", env=new)
    checked = ("run", "--pin=v1", "--audit", "--strict", "--report=start.json")
    served = project.run(*checked, *app, *arguments, env=new)
    assert "compiling" not in served.stdout and results(served) == results(stock)
    report = json.loads(Path("start.json").read_text())
    assert (report["clients"]["folder"]["hits"], report["not_covered"]) == (1, {})
    assert "kcache: warning" not in served.stderr


@pytest.mark.frameworks("warp")
def test_warp(project):
    on_a_new_node(project, "warp", WARP)


@pytest.mark.frameworks("jax")
def test_jax_in_two_processes(project):
    on_a_new_node(project, "jax", JAX, *free_ports(1))


@pytest.mark.frameworks("vllm")
@pytest.mark.long
def test_vllm(project):
    on_a_new_node(project, "vllm", VLLM)


@pytest.mark.frameworks("jax")
def test_a_folder_with_the_programs_arrays_ships_only_if_asked(project):
    project.write({"app.py": JAX.replace("x * 3 + rank", "x + (x[0] * numpy.arange(99.0)).sum()")})
    app = (sys.executable, "app.py", *free_ports(1))
    project.run("run", "--record=app.jsonl", "--folder=jax", *app)
    project.run("warm", "app.jsonl", "--pin=v1")
    assert "arrays are built into" in project.run("export", "b", "--pin=v1", status=1).stderr
    project.run("export", "b", "--pin=v1", "--with-data")
