"""Compile errors are cached too, for programs that try a compile and then fall back."""

import os
import signal
import sys
from pathlib import Path

import pytest
from cupy_programs import python, same_as_stock
from freshness_cases import IS_A
from support import ENDLESS, KERNEL, counts, finish, wait_until

from kcache.tools.nvrtc.library import Nvrtc

PROBE = f"""
try:
    nvrtc('#include "outer.h"' + {KERNEL!r}, "-Iinc")
    print("fast")
except compiler.CompileException as error:
    print("slow:", error.get_message().splitlines()[0])
"""
FILES = {"inc/outer.h": '#include "optional.h"\n'}


@pytest.mark.short
@pytest.mark.long
def test_a_compile_error_is_recorded_warmed_and_given_again_when_frozen(project):
    project.write(FILES)
    said = same_as_stock(project, PROBE)
    assert "optional.h" in said and project.json("stats")["hits"] == 1
    project.run("run", "--record=r.jsonl", *python(PROBE))

    warmed = project.json("warm", "r.jsonl", "--arch=90", "--cache-dir=new", "--pin=p")
    assert counts(warmed) == (1, 0, 0) and warmed["kernels"][0]["refused"]
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new", "--check")
    project.run("export", "bundle", "--cache-dir=new", "--pin=p")
    project.run("import", "bundle", "--cache-dir=shipped")
    assert project.run("run", "--frozen", "--cache-dir=shipped", *python(PROBE)).stdout == said
    assert project.json("verify", "--rebuild", "--cache-dir=shipped")["rebuilt"] == 1


@pytest.mark.parametrize("mended", ["inc/optional.h", "inc/outer.h"])
@pytest.mark.long
def test_a_cached_error_ends_when_a_header_appears_or_its_includer_changes(project, mended):
    project.write(FILES)
    assert "slow" in project.run("run", *python(PROBE)).stdout
    (entry,) = project.json("inspect", "k")["entries"]
    assert entry["refused"] and entry["state"] == "fresh"
    assert "no binary" in project.run("inspect", "k", "-o", "out", status=1).stderr
    project.write({mended: IS_A})
    assert project.json("inspect", "k")["entries"][0]["state"] == "stale"
    assert "frozen" in project.run("run", "--frozen", *python(PROBE), status=None).stderr
    assert project.run("run", *python(PROBE)).stdout == "fast\n"


def test_a_manifests_kernel_fails_even_if_its_compile_error_is_cached(project):
    project.write({"k.cu": "wrong;", "kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "90"'})
    project.run("warm", status=1)
    assert not project.entry_files()
    project.run("run", *python("raw_module('wrong;')"), status=None)
    assert len(project.entry_files()) == 1
    for flags in ([], ["--check"]):
        assert "k.cu(1): error" in project.run("warm", *flags, status=1).stderr


def test_a_recorded_kernel_that_compiled_then_still_has_to(project):
    for files in (FILES, {"inc/optional.h": IS_A}):  # the later answer counts
        project.write(files)
        project.run("run", "--record=r.jsonl", *python(PROBE))
    Path("inc/optional.h").unlink()
    assert counts(project.json("warm", "r.jsonl", "--arch=90", status=1)) == (0, 0, 1)


@pytest.mark.parametrize("ending", ["crash", "time-out"])
def test_a_crash_or_a_time_out_is_not_cached_as_a_compile_error(project, ending):
    project.write({"endless.cu": ENDLESS})
    header = '{"format": "kcache-recording", "version": 1}\n'
    line = r'{"source": "#include \"endless.cu\"", "include": ["."], "verdict": "refused"}'
    project.write({"r.jsonl": header + line})
    limit = "--timeout=1" if ending == "time-out" else "--timeout=60"
    process = project.start("warm", "r.jsonl", "--arch=90", limit, env={"KCACHE_PCH": 0})
    if ending == "crash":
        os.kill(wait_until(project.workers)[0], signal.SIGSEGV)
    finish(process, 1)
    assert not project.entry_files()


def test_running_out_of_memory_is_not_a_compile_error(project):
    body = f"""
import ctypes, resource, sys
from {Nvrtc.__module__} import Nvrtc
from kcache.clients import registry
nvrtc = Nvrtc(ctypes.CDLL(path := registry.find().compiler.path), path)
assert nvrtc.compile("wrong;", "k.cu", [], "ptx").has_source_error
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
source = "#define A(x) x x x x x x x x\\n__device__ int f[] = {{ A(A(A(A(A(A(A(A(1+)))))))) 1 }};"
resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20),) * 2)
result = nvrtc.compile(source, "k.cu", [], "ptx")
print(result.binary, result.has_source_error)
"""
    assert project.run("-c", body, program=[sys.executable]).stdout == "None False\n"
