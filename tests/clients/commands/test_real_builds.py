"""Real libraries start their compilers, and each of those calls hits in a new container."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from command_runs import nvcc, run
from support import REPOSITORY, node

PROGRAMS = REPOSITORY / "benchmarks/programs"
pytestmark = pytest.mark.nvcc

# Without PyTorch's headers, this takes seconds and not a minute.
SMALL_EXTENSION = """
import ctypes
from torch.utils.cpp_extension import load_inline
cuda = '#include <cuda/std/utility>\\n__global__ void k() {}\\nextern "C" int one() { return 1; }'
cpp = 'extern "C" int two() { return 2; }'
path = load_inline("small", cpp, cuda, no_implicit_headers=True, is_python_module=False)
print(ctypes.CDLL(path).one(), ctypes.CDLL(path).two())
"""
TILELANG = """
import tilelang, tilelang.language as T

@T.prim_func
def add(a: T.Tensor((128,), "float32"), b: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(128):
            b[i] = a[i] + 1

with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90"}) as target:
    print("add" in tilelang.lower(add, target=target, enable_device_compile=True).kernel_source)
"""


def container(name):
    if not shutil.which("ninja"):
        pytest.skip("needs ninja")
    targets = {"TORCH_CUDA_ARCH_LIST": "9.0+PTX", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    home = (
        {"CUDA_HOME": Path(nvcc()).resolve().parents[1]}
        if b"ELF" in Path(nvcc()).read_bytes()[:4]
        else {}
    )
    return (
        node(f"../{name}")
        | targets
        | home
        | {"TORCH_NO_COMPILER_WRAPPER": 1, "XDG_CACHE_HOME": Path(f"../{name}/cache").resolve()}
    )


def hits_after_warm(project, program, commands):
    """Record a program, build its commands in another container, and run it there."""
    script = shlex.join([sys.executable, str(program)])
    first = run(project, script, "--record=r.jsonl", "--strict", env=container("first"))
    assert first.counts == (0, commands, 0)
    project.run("warm", "r.jsonl", "--strict", env=container("new"))
    again = run(project, script, "--audit", "--strict", env=container("new"))
    assert (again.counts, again.stdout) == ((commands, 0, 0), first.stdout)
    return again.stdout


@pytest.mark.frameworks("torch")
def test_a_small_extension(project):
    project.write({"app.py": SMALL_EXTENSION})
    assert hits_after_warm(project, "app.py", 2) == "1 2\n"


@pytest.mark.gpu
@pytest.mark.frameworks("torch")
def test_an_extensions_kernel_runs_from_another_homes_object(project):
    script = shlex.join([sys.executable, str(PROGRAMS / "extension.py")])
    for name, counts in (("first", (0, 2, 0)), ("new", (2, 0, 0))):
        env = container(name) | {"KCACHE_DIR": project.store}
        assert run(project, script, env=env).counts == counts


@pytest.mark.long
@pytest.mark.frameworks("tilelang")
def test_tilelang(project):
    project.write({"app.py": TILELANG})
    assert hits_after_warm(project, "app.py", 1).endswith("True\n")
