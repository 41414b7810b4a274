"""Programs that reach CuPy's compile path on a machine with no GPU."""

import os
import sys

from support import nvrtc_library

# Folders that each hold one more CuPy, made with `pip install --no-deps --target`.
OTHER_CUPYS = [path for path in os.environ.get("TEST_CUPY_PATHS", "").split(os.pathsep) if path]
PRELUDE = """
import io, os, re, sys, cupy
from cupy.cuda import compiler

# CuPy remembers this for each device, and so would ask for one.
compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__

def nvrtc(source, *options, **keywords):
    '''The cubin, with none of RawModule's defaults.'''
    return compiler.compile_using_nvrtc(source, options, arch="90", **keywords)[0]

def nvcc(source, *options, **keywords):
    keywords["separate_compilation"] = compiler._is_cudadevrt_needed(options)
    return compiler.compile_using_nvcc(source, options, "90", **keywords)

def raw_module(source, *options, **keywords):
    '''What RawModule calls. With no driver, only the final load fails.'''
    keywords.setdefault("prepend_cupy_headers", False)
    try:
        cupy._core.core.compile_with_cache(source, options, arch="90", **keywords)
    except RuntimeError as error:
        assert "libcuda" in str(error) or "CUDA_ERROR" in str(error) or "cudaError" in str(error)
"""


def python(body, prelude=PRELUDE):
    return "--", sys.executable, "-c", prelude + body


def cupy_environment(cupy_path):
    return {
        "LD_LIBRARY_PATH": os.path.dirname(nvrtc_library()),  # CuPy 13 does not find the wheel
        "PYTHONPATH": os.pathsep.join(filter(None, [cupy_path, os.environ.get("PYTHONPATH")])),
    }


def same_as_stock(project, body, env=None):
    """Return a program's output, which must be the same without kcache, on a miss and on a hit."""
    stock = project.run(*python(body)[2:], program=[sys.executable], env=env).stdout
    stock = stock.replace("\0", "")  # NVRTC leaves one at the end of what ptxas said
    for _ in range(2):
        assert project.run("run", *python(body), env=env).stdout.replace("\0", "") == stock
    return stock


def elementwise(name="cupy_copy", kind="float", rank=1, contiguous=1, small=1, operation="in0"):
    """Return a source like those that CuPy generates. CuPy itself would need a GPU for that."""
    array = f"CArray<{kind}, {rank}, {contiguous}, {small}>"
    headers = "".join(f"#include <cupy/{each}.cuh>\n" for each in ("complex", "carray", "atomics"))
    arguments = f"const {array} source, {array} destination, CIndexer<{rank}, {small}> at"
    return f"""{headers}typedef {kind} in0_type;
extern "C" __global__ void {name}__{kind}_{kind}({arguments}) {{
    CUPY_FOR(i, at.size()) {{
        at.set(i);
        const in0_type in0 = source[at.get()];
        destination[at.get()] = {operation};
    }}
}}"""
