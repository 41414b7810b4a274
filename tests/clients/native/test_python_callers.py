"""ctypes, cuda.bindings, cuda.core and CuPy, under the C library."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from cupy_programs import python
from freshness_cases import CASES, IS_A, IS_B, steps_of
from support import (
    KCACHE,
    KERNEL,
    REPOSITORY,
    counts,
    nvrtc_library,
    profile_of,
    value_in,
    wait_until,
)

from kcache.clients.native import fields
from kcache.util.errors import InternalError

CTYPES = f"""
import ctypes, glob, os, sys
# NVRTC 13.0 does not look beside itself for these.
for builtins in glob.glob({os.path.dirname(nvrtc_library())!r} + "/libnvrtc-builtins.so.*"):
    ctypes.CDLL(builtins)
def compile_it(source, *options, name=None, library={nvrtc_library()!r}, before=None):
    global nvrtc, program
    nvrtc, program, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name, 0, None, None)
    before and before()
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    print(nvrtc.nvrtcCompileProgram(program, len(words), words))
    show()
def show():
    for kind in ("PTX", "ProgramLog"):
        getattr(nvrtc, f"nvrtcGet{{kind}}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{{kind}}")(program, text)
        print(text.raw)
source = {IS_A + KERNEL!r}
"""
CALLERS = {
    "ctypes": CTYPES
    + "compile_it(source, '-Dtile'); compile_it(source, '-arch=sm_80', '-arch=sm_90')",
    "cuda.bindings": f"""
from cuda.bindings import nvrtc
_, program = nvrtc.nvrtcCreateProgram({(IS_A + KERNEL).encode()!r}, b"k.cu", 0, [], [])
print(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=compute_90"]))
nvrtc.nvrtcGetPTX(program, ptx := b" " * nvrtc.nvrtcGetPTXSize(program)[1])
print(ptx)""",
    "cuda.core": """
from cuda import core
from kcache.tools import binaries
options = core.ProgramOptions(arch="sm_90", std="c++17")
source = "template <int> __global__ void t(int* x) { *x = 7; }"
code = core.Program(source, "c++", options).compile("cubin", name_expressions=["t<1>"])
print(binaries.code(bytes(code.code)), code.symbol_mapping)""",
}


def same_as_bare(project, body, *flags, env=None):
    bare = project.run("-c", body, program=[sys.executable], env=env).stdout
    for _ in range(2):
        assert project.run("run", *flags, *python(body, ""), env=env).stdout == bare
    return project.json("stats")


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.long
def test_the_second_run_hits_with_the_bare_librarys_code(project, caller):
    pytest.importorskip(caller)
    ((client, tally),) = same_as_bare(project, CALLERS[caller])["clients"].items()
    assert client == caller.replace("core", "bindings")
    assert tally["hits"] == tally["misses"] > 0 == tally["bypassed"]


def test_the_freshness_cases(project):
    command = [
        *KCACHE,
        "run",
        "--",
        sys.executable,
        REPOSITORY / "tests/differential/bare_nvrtc.py",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, nvrtc_library()], **pipes) as program:
        for name, case in CASES.items():
            root = project.root / name.replace(" ", "-").replace(",", "")
            for value, is_cached in steps_of(case, root):
                call = {"source": (root / "src/k.cu").read_bytes().decode(), "name": "src/k.cu"}
                call |= {"options": [*case.options.split(), "-arch=sm_90"], "cwd": str(root)}
                if name == "toolkit header shadowed":
                    call["options"] += [f"-I{folder}" for folder in profile_of().after]
                before = project.keys()
                print(
                    json.dumps(call | {"emit": "cubin", "headers": {}}),
                    file=program.stdin,
                    flush=True,
                )
                assert (
                    value_in(bytes.fromhex(json.loads(program.stdout.readline())["binary"]))
                    == value
                ), name
                assert not is_cached or project.keys() == before, name
    assert not project.json("stats")["bypassed"]


def test_its_name_for_the_source_counts(project):
    body = "source = '__device__ char file[] = __FILE__;'\n"
    body += "for name in (None, b'a.cu', b'./a.cu', b'b/a.cu', os.getcwdb() + b'/a.cu'):\n"
    body += "    compile_it(source, '-arch=compute_90', name=name)"
    assert same_as_bare(project, CTYPES + body)["hits"] == 5


@pytest.mark.parametrize("is_on_disk", [False, True])
@pytest.mark.long
def test_a_source_finds_itself_under_its_name(project, is_on_disk):
    project.write(
        {"inc/again.h": '#include "gen.cu"'} | ({"gen.cu": "#define V 2"} if is_on_disk else {})
    )
    twice = "#ifdef AGAIN\n#define V 1\n#else\n#define AGAIN\n#include %s" + KERNEL + "#endif"
    probe = "#if __has_include(%s)\n#define V 1\n#else\n#define V 2\n#endif" + KERNEL
    sources = [each % name for each in (twice, probe) for name in ('"gen.cu"', "<gen.cu>")]
    sources += [twice % "<again.h>", twice % "__FILE__", '#define N "gen.cu"\n' + twice % "N"]
    names = [f"{project.root}/gen.cu", "other.cu", "gen.cu", "./gen.cu", "inc/gen.cu"]
    calls = [(source, name.encode()) for source in sources for name in names + names[:1]]
    body = f"for source, name in {calls!r}: compile_it(source, '-Iinc', name=name)"
    same_as_bare(project, CTYPES + body)


def test_a_name_that_is_not_utf_8(project):
    same_as_bare(project, CTYPES + r"compile_it('__device__ char f[] = __FILE__;', name=b'\xff')")


def test_an_edit_to_the_file_that_it_was_read_from_is_noticed(project):
    project.write({"k.cu": IS_A + KERNEL, "other.cu": "// not the source"})
    body = "compile_it(open('k.cu').read(), name=b'k.cu'); compile_it(';', name=b'other.cu')"
    project.run("run", "--record=r.jsonl", *python(body, CTYPES))
    project.write({"other.cu": "// nor is this"})
    project.run("warm", "r.jsonl", "--arch=90", "--check")
    project.write({"k.cu": IS_B + KERNEL})
    project.run("warm", "r.jsonl", "--arch=90", "--check", status=1)
    (entry,) = project.json("inspect", "k.cu")["entries"]
    assert entry["state"] == "stale" and f"+{IS_B.strip()}" in entry["changes"][0]["diff"]


def test_a_run_inside_a_run_reports_to_both(project):
    inner = [*KCACHE, "run", "--frozen", *python("compile_it(source)", CTYPES)]
    said = project.run("run", "--record=r.jsonl", "--strict", "--", *inner, status=1).stderr
    assert "error: a kernel missed while frozen" in said


def test_a_target_that_nvrtc_lacks_is_not_reported_as_another(project):
    program = python("compile_it(source, '-arch=sm_80', '-arch=sm_10')", CTYPES)
    project.run("run", *program)
    (miss,) = project.json("inspect", "--misses")["misses"]
    assert miss["reason"].endswith("NVRTC refuses its options")


def test_a_headers_own_name_is_spelled_as_it_was_found(project):
    project.write({"inc/f.h": "__device__ char file[] = __FILE__;"})
    for folder in ("inc", project.root / "inc"):
        stats = same_as_bare(project, f"{CTYPES}compile_it('#include <f.h>', '-I{folder}')")
    assert (stats["hits"], stats["bypassed"]) == (2, {})


def test_an_answer_stands_after_the_real_library_has_caught_up(project):
    project.write({"v.h": IS_A})
    source = '#include "v.h"' + KERNEL
    body = f"compile_it({source!r}); os.chdir('/')\n"
    same_as_bare(project, CTYPES + body + "nvrtc.nvrtcSetFlowCallback(program, None, None); show()")


def test_a_program_that_clears_its_environment_is_still_served(project):
    assert same_as_bare(project, CTYPES + "os.environ.clear(); compile_it(source)")["hits"] == 1


def test_a_recording_says_if_warm_has_found_another_release_by_that_name(project, other_nvrtc):
    body = f"compile_it(source, library={other_nvrtc['LD_PRELOAD']!r})"
    project.run("run", "--record=r.jsonl", *python(body, CTYPES))
    project.write({"r.jsonl": Path("r.jsonl").read_text().replace('"NVRTC 1', '"NVRTC 9')})
    assert "was recorded with NVRTC 9" in project.run("warm", "r.jsonl", "--arch=90").stderr


def test_two_libraries_in_one_process_stay_apart(project, other_nvrtc):
    body = f"compile_it(source); compile_it(source, library={other_nvrtc['LD_PRELOAD']!r})"
    assert same_as_bare(project, CTYPES + body)["hits"] == 2
    assert len({entry["compiler"] for entry in project.json("inspect", "k")["entries"]}) == 2


def test_a_library_that_is_loaded_again_and_again(project):
    body = "import _ctypes\nfor _ in range(40): compile_it(source); _ctypes.dlclose(nvrtc._handle)"
    project.run("run", *python(body, CTYPES))
    assert project.json("stats")["hits"] == 39


CALLBACK = """
stop = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 1)
compile_it(source, before=lambda: nvrtc.nvrtcSetFlowCallback(program, stop, None))"""


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (CALLBACK, "callback"),
        ("compile_it(source, '--use-pch=absent.pch')", "options"),
        ("compile_it(source, '-arch=native')", "options"),
        ("compile_it(source, '')", "options"),
        ("""compile_it('__global__ void k() { asm("wrong;"); }', '-arch=sm_90')""", "options"),
        ("compile_it(source); nvrtc.nvrtcCompileProgram(program, 0, None); show()", "unknown call"),
        (
            f"print(ctypes.CDLL({nvrtc_library()!r}).nvrtcCompileProgram(None, 0, None))",
            "private entry point",
        ),
    ],
)
@pytest.mark.long
def test_what_is_not_understood_goes_to_the_real_library_and_is_counted(project, body, reason):
    assert same_as_bare(project, CTYPES + body)["bypassed"] == {reason: 2}
    failed = project.run("run", "--frozen", "--strict", *python(body, CTYPES), status=1)
    assert f"@ctypes ({reason})" in failed.stderr


@pytest.mark.nvcc
def test_nvvm_is_counted_and_reported(project):
    body = "from cuda import pathfinder; nvvm = ctypes.CDLL(sys.argv[1])\n"
    body += "nvvm.nvvmCreateProgram(ctypes.byref(program := ctypes.c_void_p()))\n"
    body += "print(nvvm.nvvmCompileProgram(program, 0, None))"
    root = Path(profile_of("nvcc").compiler.path.split()[-1]).resolve().parent.parent
    command = (*python(body, CTYPES), next(root.rglob("libnvvm.so.4")))
    bare = project.run(*command[2:], program=[sys.executable]).stdout
    audit = project.run("run", "--audit", *command, status=1)
    assert audit.stdout == bare and "(NVVM): 1 kernel" in audit.stderr and not project.keys()


def test_a_process_that_never_compiles_loads_and_starts_nothing(project):
    body = f"ctypes.CDLL({nvrtc_library()!r}).nvrtcVersion(*[ctypes.byref(ctypes.c_int())] * 2)\n"
    body += "print('client.so' in open('/proc/self/maps').read(), flush=True); input()"
    program = project.start("run", *python(body, CTYPES), stdin=subprocess.PIPE)
    assert (
        program.stdout.readline() == "False\n" and not project.proxies() + project.own_processes()
    )
    assert program.communicate("\n") == ("", "") and not project.store.exists()


def test_the_setting_leaves_the_library_out(project):
    body = "compile_it(source); assert 'hook' not in os.getenv('LD_PRELOAD', '')"
    assert not same_as_bare(project, CTYPES + body, env={"KCACHE_CLIENTS": "cupy"})["entries"]
    assert (
        "choose from"
        in project.run("run", "--", "true", env={"KCACHE_CLIENTS": "x"}, status=2).stderr
    )


def test_a_proxy_that_is_killed_is_started_again_and_ends_with_its_program(project):
    body = "for line in sys.stdin: compile_it(source); print('done', flush=True)"
    program = project.start("run", *python(body, CTYPES), stdin=subprocess.PIPE)
    for _ in range(2):
        print(file=program.stdin, flush=True)
        assert "done\n" in iter(program.stdout.readline, "")
        os.kill(project.proxies()[0], 9)
    assert program.communicate("\n")[1] == "" and project.json("stats")["hits"] == 2
    wait_until(lambda: not project.proxies() + project.own_processes(), 10)


def test_no_compile_of_cupys_is_seen_twice(project):
    body = f"raw_module({IS_A + KERNEL!r}, '--ftz=false'); raw_module({IS_A + KERNEL!r}, '-I-')"
    project.run("run", *python(f"{body}\nprint(open('/proc/self/maps').read().count('hook.so'))"))
    assert project.json("stats")["clients"] == {"cupy": {"hits": 0, "misses": 1, "bypassed": 1}}


def test_an_unrecognised_cupy_is_served_with_its_own_cache_off(project):
    future = "from kcache.clients.cupy import patches; patches._EXPECTED['_renamed'] = set()"
    project.write({"site/sitecustomize.py": future, "inc/v.h": IS_A})
    env = {"PYTHONPATH": os.pathsep.join([str(project.root / "site"), os.getenv("PYTHONPATH", "")])}
    source = '#include "v.h"' + KERNEL
    program = python(f"raw_module({source!r}, '-Iinc')")
    assert not project.run(
        "run", "--record=r.jsonl", "--cache-dir=ci", *program, env=env
    ).stderr.count("warn")
    project.run("warm", "r.jsonl", "--arch=90", "--strict")
    project.run("run", "--frozen", "--strict", *program, env=env)
    assert not list(Path(os.environ["CUPY_CACHE_DIR"]).glob("*"))
    project.write({"inc/v.h": "#define V 1"})
    assert "v.h changed" in project.run("run", "--frozen", *program, env=env, status=None).stderr


@pytest.mark.parametrize(
    "library", ["libnvrtc.so.99", "./lib/libnvrtc.so.12", "package:lib/libnvrtc.so.12"]
)
def test_warm_only_warns_of_a_kernel_whose_library_it_can_not_trust(project, library):
    Path("lib").symlink_to(os.path.dirname(nvrtc_library()))
    line = {"name": "k@torch", "client": "torch", "library": library, "source": IS_A + KERNEL}
    lines = [{"format": "kcache-recording", "version": 2}, line, {"source": IS_A + KERNEL}]
    project.write({"r.jsonl": "".join(f"{json.dumps(each)}\n" for each in lines)})
    said = project.run("warm", "r.jsonl", "--arch=90").stderr
    assert "1 kernel of torch can't be built" in said and len(project.keys()) == 1
    project.run("warm", "r.jsonl", "--arch=90", "--strict", status=1)


def test_it_looks_ahead_by_what_the_store_remembers(project):
    body = "for n in range(4): compile_it(source, f'-DN={n}', '-arch=' + sys.argv[1]); input()"
    command = ("run", *python(body, CTYPES))
    project.start(*command, "sm_80", stdin=subprocess.PIPE).communicate("\n" * 4)
    wait_until(lambda: not project.proxies())
    program = project.start(*command, "sm_90", stdin=subprocess.PIPE)
    wait_until(lambda: len(project.keys()) == 8)
    program.communicate("\n" * 4)
    assert project.json("stats")["guesses_used"] == 3


def test_other_caches_are_off_while_recording(project):
    body = "print(os.getenv('USE_PYTORCH_KERNEL_CACHE'), os.getenv('OPENMM_CACHE_DIR'))"
    body += "; compile_it('')"
    said = [
        project.run("run", *flags, *python(body, CTYPES)).stdout
        for flags in ((), ["--record=r.jsonl"])
    ]
    assert [each.splitlines()[0] for each in said] == ["None None", "0 /dev/null"]
    assert counts(project.json("warm", "r.jsonl", "--arch=90", "--check")) == (0, 1, 0)


def test_doctor_tries_it(project):
    (check,) = [c for c in project.json("doctor")["checks"] if c["subject"] == "clients"]
    assert (check["status"], project.keys()) == ("ok", set()) and "answered" in check["detail"]


def test_fields_come_back_as_they_were_or_not_at_all():
    rng = random.Random(15)
    for _ in range(2000):
        given = [
            (rng.choice("sonk"), rng.randbytes(rng.randrange(9))) for _ in range(rng.randrange(5))
        ]
        data = fields.encode(given)
        assert fields.decode(data) == given
        try:
            shorter = fields.decode(data[: rng.randrange(len(data) + 1)])
        except InternalError:
            continue
        assert shorter == given[: len(shorter)]
