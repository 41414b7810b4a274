"""nvcc and device linking: recorded, warmed with no GPU, and run with no compiler."""

import os
import shutil
import sys

import pytest
from freshness_cases import IS_A, IS_B
from support import A, B, counts, gpus, nvrtc_library, profile_of

import kcache

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

PLAIN = '#include "v.h"\nextern "C" __global__ void k(int* out) { *out = V; }'
CHILD_LAUNCH = """#include "v.h"
__global__ void child(int* out) { *out = V; }
extern "C" __global__ void k(int* out) { child<<<1, 1>>>(out); }
"""
KINDS = [
    pytest.param("nvcc", PLAIN, (), marks=pytest.mark.nvcc, id="nvcc"),
    pytest.param("nvcc", CHILD_LAUNCH, ("-dc",), marks=pytest.mark.nvcc, id="nvcc -dc"),
    pytest.param("nvcc", CHILD_LAUNCH, ("-rdc=true",), marks=pytest.mark.nvcc, id="nvcc -rdc"),
    pytest.param("nvrtc", CHILD_LAUNCH, ("-dc",), id="NVRTC -dc"),
]
FFT_CALLBACK = """
import cupy
code = '''__device__ float2 twice(void* data, unsigned long long at, void*, void*) {
    float2 x = ((float2*)data)[at]; x.x *= 2; x.y *= 2; return x; }'''
with cupy.fft.config.set_cufft_callbacks(cb_load=code, cb_load_name="twice", cb_ver="jit"):
    print(cupy.fft.fft(cupy.ones(64, "complex64"))[0])
"""


def program(project, backend, source, options):
    options = (f"-I{project.root}/inc", *options)
    code = f"""import cupy
out = cupy.zeros(1, "int32")
cupy.RawKernel({source!r}, "k", {options}, {backend!r})((1,), (1,), (out,))
print(int((out + 0)[0]))"""
    return "--", sys.executable, "-c", code


def warmed_with_no_gpu(project, command):
    project.write({"inc/v.h": IS_A})
    assert project.run("run", "--record=r.jsonl", "--cache-dir=ci", *command).stdout == f"{A}\n"
    project.write({"inc/v.h": IS_B})
    target = f"--arch={gpus()[0].capability}"
    assert counts(project.json("warm", "r.jsonl", target, env={"CUDA_VISIBLE_DEVICES": ""}))[2] == 0


@pytest.mark.parametrize(("backend", "source", "options"), KINDS)
def test_recorded_warmed_and_run_frozen(project, backend, source, options):
    warmed_with_no_gpu(project, command := program(project, backend, source, options))
    frozen = project.run("run", "--frozen", "--strict", *command, env={"NVCC": "/nowhere"})
    assert (frozen.stdout, frozen.stderr) == (f"{B}\n", "")
    assert not project.json("stats")["bypassed"]
    assert not project.json("verify", "--load", "--rebuild")["problems"]


@pytest.mark.parametrize(("backend", "source", "options"), KINDS)
def test_load(project, backend, source, options):
    project.write({"inc/v.h": IS_A})
    out = cupy.zeros(1, "int32")
    with kcache.Cache() as cache:
        module = cache.load(source, include=["inc"], options=options, backend=backend)
        module.get_function("k")((1,), (1,), (out,))
    assert int(out[0]) == A


@pytest.mark.skipif(os.geteuid() or not shutil.which("unshare"), reason="needs root, to hide files")
@pytest.mark.parametrize("hidden", ["nvrtc", "nvjitlink"])
def test_with_a_library_hidden(project, hidden):
    """With no NVRTC, everything comes from the store. With no nvJitLink, the driver links."""
    command = program(project, "nvrtc", CHILD_LAUNCH, ("-dc",))
    warmed_with_no_gpu(project, command)
    library = nvrtc_library() if hidden == "nvrtc" else profile_of(hidden).compiler.path
    name = os.path.basename(library).partition(".")[0]
    script = f'for f in $(find {sys.prefix} /usr/local -name "{name}.so*" -type f)'
    script += '; do mount --bind /dev/null "$f"; done; exec "$@"'
    hiding = ["unshare", "-m", "sh", "-c", script, "sh", sys.executable, "-m", "kcache"]
    assert project.run("run", "--frozen", *command, program=hiding).stdout == f"{B}\n"
    if hidden == "nvjitlink":
        assert project.run("run", "--cache-dir=new", *command, program=hiding).stdout == f"{B}\n"
        assert project.json("stats", "--cache-dir=new")["bypassed"] == {"device linking": 1}


def test_lto_for_cufft_callbacks(project):
    stock = project.run("-c", FFT_CALLBACK, program=[sys.executable], status=None)
    if stock.returncode:
        pytest.skip(f"this CuPy can't do it: {stock.stderr.strip()[-300:]}")
    shutil.rmtree(os.environ["CUPY_CACHE_DIR"])
    for flags in ((), ("--frozen",)):
        said = project.run("run", *flags, "--", sys.executable, "-c", FFT_CALLBACK).stdout
        assert said == stock.stdout == "(128+0j)\n"
    assert "ltoir" in {entry["emit"] for entry in project.json("list")["entries"]}
