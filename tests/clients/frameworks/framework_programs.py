"""Programs for the frameworks that need no GPU, and helpers to run them."""

import json
import sys
from pathlib import Path

from support import node, read_entry

TRITON = """
import hashlib, os, sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

@triton.jit
def scale(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    at = tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) * 3)

def kernel(block=64, kind="*fp32", capability=90):
    source = ASTSource(scale, {"x": kind, "BLOCK": "constexpr"}, {"BLOCK": block})
    made = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    sums = {k: hashlib.sha256(repr(v).encode()).hexdigest() for k, v in made.asm.items()}
    print(made.name, made.metadata.shared, sorted(sums.items()), flush=True)
    return made

def launcher():
    from triton.runtime.build import compile_module_from_src
    source = '''#include <Python.h>
        static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
        static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher", 0, -1, methods};
        PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }'''
    module = compile_module_from_src(source, "launcher")
    print(module.answer(), flush=True)
    return module

exec(sys.argv[1])
"""
# A stand-in for Triton's driver. Kernels are really compiled, and a launch only notes its warps.
TUNER = """
import sys, types, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

launches = []

def by_warps(launch, quantiles):
    launch()
    return [float(launches[-1])] * 3

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_benchmarker=lambda: by_warps,
    launcher_cls=lambda source, metadata: lambda *_: launches.append(metadata.num_warps),
    utils=types.SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        load_binary=lambda *_: (1, 1, 32, 0, 1024),
        unload_module=lambda module: None,
    ),
))

@triton.jit
def fill(out, n):
    tl.static_print("front end")
    tl.store(out, n)

def tune(warps=(4, 2, 8), **how):
    launches.clear()
    tuner = triton.autotune([triton.Config({}, num_warps=n) for n in warps], ["n"], **how)(fill)
    tuner[1,](types.SimpleNamespace(dtype=tl.int32, data_ptr=lambda: 256), 5)
    print(launches, flush=True)

exec(sys.argv[1])
"""
INDUCTOR = """
import sys, torch

@torch.compile(dynamic=True)
def product(x):
    return x @ x

def show(function, size, **how):
    print(function(torch.arange(size * size * 1.0, **how).reshape(size, size)).sum().item())

exec(sys.argv[1])
"""
JAX = """
import sys, jax, numpy

@jax.jit
def loss(x):
    return (jax.numpy.tanh(x) ** 2).sum()

def show(size=4):
    print(float(loss(numpy.arange(size, dtype="float32"))))

exec(sys.argv[1])
"""


class Program:
    def __init__(self, project, source):
        self._project = project
        project.write({"app.py": source})

    def stock(self, body, env=None):
        return self._project.run("app.py", body, program=[sys.executable], env=env).stdout

    def command(self, body, *flags):
        return "run", *flags, "--", sys.executable, "app.py", body

    def run(self, body, *flags, **how):
        """Return the finished process, with the run's report as its `report`."""
        result = self._project.run(*self.command(body, "--report=report.json", *flags), **how)
        result.report = json.loads(Path("report.json").read_text())
        return result


def new_container(project, name="new"):
    """Return the variables of a container that shares nothing but the project's store."""
    return node(name) | {"KCACHE_DIR": project.store}


def stored(project, **how):
    return sorted(
        (x["client"], x["emit"], x["name"]) for x in project.json("list", **how)["entries"]
    )


def artifact_files(store):
    return sorted(x for x in Path(store).glob("v2/entries/*/*/*") if not read_entry(x).tool)


def cut(paths):
    paths = [path for path in paths if path.is_file()]
    assert paths
    for path in paths:
        with open(path, "r+b") as file:
            file.truncate(path.stat().st_size // 2)
