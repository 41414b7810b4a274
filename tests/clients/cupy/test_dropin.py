"""The drop-in, as far as it can be shown with no GPU."""

import os
import pickle
import sys
from pathlib import Path

import pytest
from cupy_programs import OTHER_CUPYS, PRELUDE, cupy_environment, python
from freshness_cases import IS_A, IS_B
from support import KERNEL, counts, nvrtc_identity, read_entry

from kcache.tools import binaries as binary
from kcache.tools.nvrtc import options

SOURCE = '#include "v.h"' + KERNEL
SPY = """
import pickle
calls, real = [], compiler._NVRTCProgram.compile
def spy(program, options=(), log_stream=None):
    result = real(program, options, log_stream)
    if program.src:
        calls.append((program.src, options, result[0]))
        pickle.dump(calls, open("stock.pickle", "wb"))
    return result
compiler._NVRTCProgram.compile = spy
"""


@pytest.mark.parametrize("cupy_path", ["", *OTHER_CUPYS])
@pytest.mark.short
def test_nvrtc_gets_what_this_cupy_would_give_it(project, cupy_path):
    env = cupy_environment(cupy_path)
    project.write({"k.cu": SOURCE, "inc/v.h": IS_A})
    body = f"raw_module({SOURCE!r}, ' -Iinc', '-DN=1')\n"
    body += f"raw_module({SOURCE!r}, '-Iinc', '-std=c++17', prepend_cupy_headers=True)\n"
    body += f"raw_module({SOURCE!r}, '-Iinc', '--fmad=false', '-w', translate_cucomplex=True)\n"
    project.run(*python(SPY + body)[2:], program=[sys.executable], env=env)
    project.run("run", *python(body), env=env)

    entries = [read_entry(path) for path in project.entry_files()]
    calls = pickle.loads(Path("stock.pickle").read_bytes())
    assert len(entries) == len(calls) == 3
    for entry, (source, given, stock) in zip(
        sorted(entries, key=lambda e: e.built.time), calls, strict=True
    ):
        request, parsed = entry.inputs.request, options.parse(given)
        assert (request.source, request.options) == (source, parsed.options)
        assert (request.arch,) == parsed.targets
        assert entry.built.context.search == tuple(map(os.path.abspath, parsed.folders))
        assert entry.built.context.own_folders == (os.path.abspath("inc"),)
        assert binary.code(entry.binary) == binary.code(stock)

    # Building a file uses the same include folders, although CuPy is not involved.
    (built,) = project.json(
        "build", "k.cu", "-Iinc", "-DN=1", "--arch=90", "--cache-dir=s", env=env
    )["kernels"]
    context = read_entry(next(Path("s").rglob(built["key"]))).built.context
    cupys = tuple(map(os.path.abspath, options.parse(calls[0][1]).folders))
    # Before CUDA 12.2 CuPy adds no runtime headers, and a file gets them last.
    has_runtime = any(Path(folder, "vector_types.h").exists() for folder in cupys)
    assert (context.search if has_runtime else context.search[:-1]) == cupys
    project.run("run", "--frozen", "--cache-dir=s", *python(body.splitlines()[0]), env=env)


def test_errors_logs_and_lowered_names_are_cupys(project):
    body = """
import io
try:
    raw_module("wrong;")
except compiler.CompileException as error:
    print(error.source, "(1): error" in str(error))
log = io.StringIO()
source = "template <int> __global__ void k() { int unused; }"
print(compiler.compile_using_nvrtc(source, arch="90", name_expressions=["k<1>"], log_stream=log)[1])
print("never referenced" in log.getvalue(), "ptxas" in log.getvalue())
"""
    stock = project.run(*python(body)[2:], program=[sys.executable]).stdout
    assert (
        project.run("run", *python(body)).stdout
        == stock
        == project.run("run", *python(body)).stdout
    )
    assert project.json("stats")["hits"] == 2  # the cached compile error is a hit too


def test_cupys_switches_for_debug_and_ptx(project):
    env = {"CUPY_COMPILE_WITH_PTX": 1, "CUPY_CUDA_COMPILE_WITH_DEBUG": 1}
    project.run("run", *python(f"raw_module({IS_A + KERNEL!r})"), env=env)
    (entry,) = project.json("inspect", "k")["entries"]
    assert (entry["emit"], entry["arch"]) == ("ptx", "compute_90") and "--device-debug" in entry[
        "options"
    ]


def test_lto_ir_as_cupyx_jit_asks_for_it(project):
    body = "program = compiler._NVRTCProgram('__device__ int f() { return 1; }', method='lto')\n"
    body += "print(program.compile(('-dlto', '-arch=compute_90'))[0][:4])"
    assert project.run("run", *python(body)).stdout == "b'\\xedCN\\x7f'\n"
    assert [entry["emit"] for entry in project.json("list")["entries"]] == ["ltoir"]


def test_entries_are_named_for_kernel_and_caller(project):
    source = 'extern "C" __global__ void __launch_bounds__(64) blur(int* x) {}'
    project.write({"filters.py": f"{PRELUDE}\nraw_module({source!r})", "app.py": "import filters"})
    project.run("run", "--", sys.executable, "app.py")
    assert [entry["name"] for entry in project.json("list")["entries"]] == ["blur@filters"]


@pytest.mark.short
def test_frozen_names_the_kernel_and_the_reason(project):
    project.write({"inc/v.h": IS_A})
    program = python(f"raw_module({SOURCE!r}, '-Iinc')")
    project.run("run", *program)
    project.run("run", "--frozen", *program)
    project.write({"inc/v.h": IS_B})
    failed = project.run("run", *program, env={"KCACHE_FROZEN": 1}, status=None)
    assert failed.returncode == 1 and "FrozenMissError" in failed.stderr
    assert "k@main for sm_90" in failed.stderr and "header inc/v.h changed" in failed.stderr
    project.with_header()
    assert counts(project.json("warm", env={"KCACHE_FROZEN": 1}))[2] == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("raw_module(source, '-I-')", "options"),
        ("compiler.compile_using_nvcc(source, ('--keep',), arch='90')", "options"),
    ],
)
def test_what_is_left_to_cupy_is_counted_and_stopped_when_frozen(project, call, reason):
    failed = project.run(
        "run", "--frozen", *python(f"source = {IS_A + KERNEL!r}\n{call}"), status=None
    )
    assert failed.returncode == 1 and f"by itself ({reason})" in failed.stderr
    assert project.json("stats")["bypassed"] == {reason: 1}


def test_frozen_refuses_jitify_before_its_search(project):
    body = "import warnings; warnings.simplefilter('ignore')\n"
    body += f"try: raw_module({IS_A + KERNEL!r}, jitify=True)\n"
    body += "except Exception as error: print(error, compiler._jitify_header_source_map_populated)"
    said = project.run("run", "--frozen", *python(body)).stdout
    assert "would compile k@main by itself (jitify)" in said and said.endswith(" False\n")
    assert project.json("stats")["bypassed"] == {"jitify": 1}


def test_an_unrecognised_cupy_is_left_alone(project):
    body = "del compiler.compile_using_nvcc\nimport kcache; kcache.install()\n"
    arguments = python(body + f"raw_module({IS_A + KERNEL!r})")[2:]
    assert "does not recognise" in project.run(*arguments, program=[sys.executable]).stderr
    assert project.json("stats")["bypassed"] == {"unknown CuPy": 1} and not project.keys()
    frozen = project.run(
        *arguments, program=[sys.executable], env={"KCACHE_FROZEN": 1}, status=None
    )
    assert frozen.returncode == 1


def test_the_dropin_starts_no_thread_and_leaves_os_alone(project):
    kernel = f"raw_module({IS_A + KERNEL!r}, prepend_cupy_headers=True)"
    report = "print(threading.active_count(), os.close is posix.close)"
    body = f"import posix, threading\n{report}\n{kernel}\n{report}"
    for _ in ("a miss", "a hit"):
        assert project.run("run", *python(body)).stdout == "1 True\n" * 2


def test_cupys_nvrtc_is_used_when_another_is_loaded_too(project, other_nvrtc):
    other = other_nvrtc["LD_PRELOAD"]
    body = f"compiler._get_nvrtc_version(); import ctypes; ctypes.CDLL({other!r})\n"
    project.run("run", *python(f"{body}raw_module({IS_A + KERNEL!r})"))
    assert project.json("inspect", "k")["entries"][0]["compiler"] == nvrtc_identity()
