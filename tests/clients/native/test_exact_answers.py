"""One case of each kind of difference between kcache's answer and the bare library's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, needs_nvrtc, profile_of, wait_until

LIBRARIES = [profile_of(tool).compiler.path for tool in ("nvrtc", "nvjitlink")]
OLD_LIBRARIES = os.environ.get("TEST_OLD_LIBRARIES", "").split()
BUILTINS = list(Path(LIBRARIES[0]).parent.glob("libnvrtc-builtins.so.*"))
PLAYER = REPOSITORY / "tests/scenarios/player.py"
PTX = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry %s() { ret; }\n"
HASH = "constexpr __device__ int hash(const char* s) { return *s ? *s + hash(s + 1) : 0; }\n"
PACKAGE = "$ROOT/site-packages/package"
V = "#include <v.h>\n__device__ int v = V;"

pytestmark = pytest.mark.skipif(not all(LIBRARIES), reason="needs NVRTC and nvJitLink")
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def compiled(source, *options, name="k.cu", get=("PTX", "ProgramLog")):
    steps = [["create", 0, source, name, {}], ["compile", 0, options]]
    return steps + [["get", 0, f"nvrtcGet{kind}"] for kind in get]


def linked(*inputs, options=()):
    getters = [["get", 0, f"nvJitLinkGet{kind}"] for kind in ("ErrorLog", "InfoLog", "LinkedCubin")]
    start = ["create_link", 0, ["-arch=sm_80", *options]]
    return [start, *inputs, ["call", 0, "nvJitLinkComplete"], *getters]


def ptx(name):
    return ["add_data", 0, 2, PTX % name, "input"]


def played(project, steps, *flags, libraries=LIBRARIES, root="root", is_bare=False):
    """Return the transcript of one scenario."""
    project.write({"scenario.json": json.dumps([steps])})
    command = [sys.executable, "-S", PLAYER, *libraries, project.root / root]
    env = {"PYTHONPATH": project.root / root / "site-packages"}
    how = {"program": command} if is_bare else {}
    with open("scenario.json") as stdin:
        arguments = () if is_bare else ("run", *flags, "--", *command)
        done = project.run(*arguments, stdin=stdin, env=env, **how)
    (transcript,) = json.loads(done.stdout)
    assert transcript is not None and "warning" not in done.stderr
    return transcript


def playing(project, steps, libraries=LIBRARIES, before="", after=""):
    """Return a command that plays the steps in its own process."""
    project.write({"steps.json": json.dumps(steps)})
    body = f"import ctypes, json, os, runpy\n{before}\nplayer = runpy.run_path({str(PLAYER)!r})\n"
    body += f"player['Player'](*{libraries!r}, '').play(json.load(open('steps.json')))\n{after}"
    return sys.executable, "-c", body


def same_as_bare(project, steps, **how):
    """Return the second run's hits, less the player's own compile, and its bypasses by cause."""
    bare = played(project, steps, is_bare=True, **how)
    assert played(project, steps, **how) == bare
    before = project.json("stats")
    assert played(project, steps, **how) == bare
    after = project.json("stats")
    assert after["misses"] == before["misses"] or after["bypassed"]
    causes = {k: n - before["uncacheable"].get(k, 0) for k, n in after["uncacheable"].items()}
    return after["hits"] - before["hits"] - 1, causes


PASTED = "#define JOIN(a, b) a##b\n__device__ int v = sizeof(JOIN(__FI, LE__));"
CASES = {
    "a constant from __FILE__": [
        ["write", "inc/v.h", HASH + "constexpr int V = hash(__FILE__) + sizeof(__BASE_FILE__);"],
        *compiled(V, "-Iinc"),
        *compiled(V, "-I./inc"),
        *compiled(V, "-Iinc", name="other.cu"),
    ],
    "the same header, found in another folder": [
        ["write", "more/v.h", HASH + "constexpr int V = hash(__FILE__);"],
        *compiled(V, "-Iinc", "-Imore"),
        ["write", "inc/v.h", HASH + "constexpr int V = hash(__FILE__);"],
        *compiled(V, "-Iinc", "-Imore"),
    ],
    "a __FILE__ that is pasted together": [
        step for name in ("a.cu", "longer.cu") for step in compiled(PASTED, name=name)
    ],
    "an unused variable": [
        *compiled("const int unused = 4;"),
        *compiled('#line 1 "named.cu"\nconst int unused = 4;'),
        *compiled("const int unused = 4;", "--diag-error=177"),
    ],
    "a missing header": [*compiled(V), *compiled(V, "-Iinc")],
    "a cubin's notes": compiled("__global__ void k() {}", "-arch=sm_80", get=["CUBIN"]),
    "a variable that is read at loading": [
        ["set_variable", "NV_NVVM_VERSION", "nvvm-latest"],
        ["spawn", compiled("__device__ int v;", "-arch=sm_80"), {}],
        ["set_variable", "NV_NVVM_VERSION", None],
        ["spawn", compiled("__device__ int v;", "-arch=sm_80"), {}],
    ],
    "a package that is upgraded beside a living process": [
        step
        for version in (1, 2)
        for step in (
            ["write", f"{PACKAGE}/v.h", f"#define V {version}"],
            ["spawn", compiled(V, f"-I{PACKAGE}"), {}],
        )
    ],
    "the status of precompiled headers": [
        *compiled("__device__ int v;"),
        ["call", 0, "nvrtcGetPCHCreateStatus"],
    ],
    "a file that changes after it was added": [
        step
        for change in (["delete", "k.ptx"], ["write", "k.ptx", PTX % "b"], ["chdir", "/"])
        for step in (["write", "k.ptx", PTX % "a"], *linked(["add_file", 0, 2, "k.ptx"], change))
    ],
    "a name expression that comes too late": [*compiled(";"), ["add_expression", 0, "k"]],
    "what the linker prints": linked(ptx("a"), ptx("b"), options=["-verbose"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_second_run_hits_with_the_bare_answer(project, case):
    calls = sum(json.dumps(CASES[case]).count(f) for f in ('"compile"', "nvJitLinkComplete"))
    assert same_as_bare(project, CASES[case]) == (calls, {})
    assert not project.json("stats")["bypassed"]


def test_a_debug_build_is_not_stored_while_its_working_directory_is_missing(project):
    steps = compiled("__global__ void k(int* x) { *x = 1; }", "-lineinfo")
    bare = played(project, steps, is_bare=True)
    played(project, steps, "--record=r.jsonl")
    shutil.rmtree(project.root / "root")
    project.run("warm", "r.jsonl", "--arch=80", "--cache-dir=new", status=None)
    assert played(project, steps, "--cache-dir=new") == bare


def test_a_second_compile_that_fails_leaves_what_the_first_made(project):
    steps = [["write", "v.h", "#define V 1"], *compiled(V, "-I.", "-arch=sm_80"), ["delete", "v.h"]]
    steps += compiled(V, "-I.", get=["CUBIN", "PTX", "ProgramLog"])[1:]
    assert same_as_bare(project, steps) == (1, {})


def test_a_header_in_memory_finds_the_source_only_under_its_name(project):
    source = '#ifndef ONCE\n#define ONCE\n#include "h.h"\n__device__ int v = 1;\n#endif'
    steps = []
    for name in ("a.cu", "b.cu"):
        steps += [["create", 0, source, name, {"h.h": '#include "a.cu"'}], *compiled("")[1:]]
    assert played(project, steps) == played(project, steps, is_bare=True)


def test_a_function_that_two_inputs_define_is_reported_by_the_call_that_adds_it(project):
    same_as_bare(project, linked(ptx("a")) + linked(ptx("a"), ptx("a")))
    assert "Multiple definition" in played(project, linked(ptx("a"), ptx("a")))


@pytest.mark.skipif(not OLD_LIBRARIES, reason="needs CUDA 12.2 or older in TEST_OLD_LIBRARIES")
def test_inputs_that_were_held_back_outlive_a_link_that_goes_live(project):
    """An old nvJitLink reads a cubin only at the end, and MALLOC_PERTURB_ spoils freed memory."""
    steps = [["create", 1, "__global__ void k() {}", "m.cu", {}]]
    steps += [["compile", 1, ["-arch=sm_80", "-dc"]], ["get", 1, "nvrtcGetCUBIN"]]
    # The second definition of `a` makes nvJitLink print, so the real library takes over there.
    cubin = ["add_data", 0, 1, [1, "nvrtcGetCUBIN"], "input"]
    steps += linked(ptx("a"), cubin, ptx("a"), ptx("b" * 20_000))
    same_as_bare(project, [["spawn", steps, {"MALLOC_PERTURB_": "165"}]], libraries=OLD_LIBRARIES)


@pytest.mark.long
@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([["set_variable", "EDG_BASE", "/absent"], *compiled("__device__ int v;")], "variable"),
        ([["spawn", compiled(";"), {"NV_NVVM_VERSION": "nvvm-latest"}]], "variable"),
        (compiled("", "--no-such-option"), "rejected option"),
        (compiled('__global__ void k() { asm("wrong;"); }', "-arch=sm_80"), "rejected PTX"),
        (compiled("", "--optix-ir", get=()), "unsupported output"),
        (compiled("", "--use-pch=absent"), "own precompiled header"),
        (linked(ptx("a"), ptx("!")), "failed link"),
    ],
)
def test_what_is_left_to_the_real_library_is_counted_by_its_cause(project, steps, cause):
    assert same_as_bare(project, steps) == (0, {cause: 1})
    assert project.json("stats")["bypassed"] == {"options": 2}


def test_a_variable_that_no_release_has_read_before_is_found(project):
    for file in BUILTINS:
        Path(file.name).symlink_to(file)
    renamed = Path(LIBRARIES[0]).read_bytes().replace(b"EDG_BASE\0", b"NEW_NAME\0")
    project.write({"libnvrtc.so": renamed})
    steps = [*compiled(";"), ["set_variable", "NEW_NAME", "/absent"], *compiled(";")]
    libraries = [project.root / "libnvrtc.so", LIBRARIES[1]]
    assert same_as_bare(project, steps, libraries=libraries) == (1, {"variable": 1})


@pytest.mark.parametrize(
    ("header", "folder", "hits"),
    [
        ("#define V 1", "$ROOT/inc", True),
        ("#define V sizeof(__FILE__)", "inc", True),
        ("constexpr int V = sizeof(__FILE__);", "$ROOT/inc", False),
        ("constexpr int V = sizeof(__FILE__);", PACKAGE, False),
    ],
)
def test_a_move_misses_only_if_the_kernel_can_tell(project, header, folder, hits):
    steps = [["write", f"{folder}/v.h", header], *compiled(V, f"-I{folder}")]
    played(project, steps)
    before, bare = project.keys(), played(project, steps, root="far/away", is_bare=True)
    assert played(project, steps, root="far/away") == bare and (project.keys() == before) == hits


@needs_nvrtc(12, 8)
def test_a_program_that_passes_pch_hits(project):
    steps = [["write", "inc/v.h", "#define V 64"], *compiled(V, "-Iinc", "--pch", get=["PTX"])]
    assert same_as_bare(project, steps) == (1, {})


def test_a_program_that_loads_the_builtins_from_another_folder_hits(project):
    Path("lib").mkdir()
    libraries = [shutil.copy(LIBRARIES[0], project.root / "lib"), LIBRARIES[1]]
    loading = f"ctypes.CDLL({str(BUILTINS[0])!r})"
    command = playing(project, compiled("__device__ int v;"), libraries, before=loading)
    bare = project.run(program=command).stdout
    for _ in range(2):
        served = project.run("run", "--", *command)
        assert (served.stdout, served.stderr) == (bare, "")
    assert project.json("stats")["hits"] == 1


def test_a_hit_that_is_compiled_again_saves_no_time(project):
    steps = [*linked(ptx("a")), ["call", 0, "nvJitLinkComplete"]]
    for _ in range(2):
        project.run("run", "--", *playing(project, steps))
    stats = project.json("stats")
    assert (stats["hits"], stats["seconds_saved"]) == (1, 0)


@needs_gcc
def test_a_link_sends_each_input_twice_and_counts_once(project):
    counter = """#include <stdio.h>
        #include <sys/socket.h>
        static long sent;
        ssize_t send(int fd, const void *bytes, size_t size, int flags) {
            sent += size;
            return sendto(fd, bytes, size, flags, 0, 0);
        }
        __attribute__((destructor)) static void end(void) { if (sent) printf("%ld", sent); }"""
    project.write({"count.c": counter})
    subprocess.run(["gcc", "-shared", "-fPIC", "count.c", "-o", "count.so"], check=True)
    inputs = [["add_data", 0, 2, PTX % f"k{n}" + "// text\n" * 12_500, None] for n in range(40)]
    # This takes the hook out of LD_PRELOAD, so Python has to load it.
    command = ("env", f"LD_PRELOAD={project.root}/count.so", *playing(project, linked(*inputs)))
    for _ in range(2):
        sent = int(project.run("run", "--", *command).stdout.splitlines()[-1])
        assert 2 * 40 * 100_000 < sent < 3 * 40 * 100_000
    stats = project.json("stats")
    assert (stats["misses"], stats["hits"], stats["entries"]) == (1, 1, 41)


@pytest.mark.long
def test_a_pinned_link_travels_with_its_steps(project):
    steps = linked(ptx("a"), ptx("b"))
    bare = played(project, steps, "--record=r.jsonl", "--cache-dir=ci")
    project.run("warm", "r.jsonl", "--arch=80", "--strict", "--pin=p", "--cache-dir=built")
    project.run("export", "p.kcache", "--pin=p", "--cache-dir=built")
    project.run("import", "p.kcache")
    assert played(project, steps, "--frozen", "--strict") == bare
    assert [entry["emit"] for entry in project.json("list")["entries"]].count("added") == 2
    assert not project.json("verify", "--rebuild")["problems"]


def test_a_recording_in_another_folder_keeps_the_programs_folders_and_spelling(project):
    project.write({"inc/v.h": "constexpr int V = sizeof(__FILE__);", "out/.keep": ""})
    steps = compiled(V, "-I./inc") + compiled(V, f"-I{project.root}/inc")
    command = playing(project, steps)
    project.run("run", "--record=out/r.jsonl", "--cache-dir=ci", "--strict", "--", *command)
    project.run("warm", "out/r.jsonl", "--arch=90", "--strict")
    frozen = project.run("run", "--frozen", "--strict", "--", *command)
    assert frozen.stdout == project.run(program=command).stdout


@needs_gcc
def test_a_library_that_only_has_a_name_like_nvrtcs_is_no_compiler(project):
    source = """int nvrtcCreateProgram(), nvrtcCompileProgram();
        int nvrtcBuild(const char *source) {
            void *program;
            nvrtcCreateProgram(&program, source, "k.cu", 0, (void *)0, (void *)0);
            return nvrtcCompileProgram(program, 0, (void *)0);
        }"""
    project.write({"util.c": source})
    build = ["gcc", "-std=gnu11", "-shared", "-fPIC", "util.c", "-o", "libnvrtc_util.so"]
    subprocess.run([*build, LIBRARIES[0], f"-Wl,-rpath,{Path(LIBRARIES[0]).parent}"], check=True)
    body = "import ctypes; ctypes.CDLL('./libnvrtc_util.so').nvrtcBuild(b'__global__ void k() {}')"
    said = project.run("run", "--audit", "--", sys.executable, "-c", body, status=1).stderr
    assert "k@nvrtc_util" in said


def test_nothing_is_written_once_a_program_has_ended_abruptly(project):
    project.run("run", "--", *playing(project, compiled(";"), after="os._exit(0)"))
    shutil.move(project.store, "copy")
    wait_until(lambda: not project.proxies() + project.own_processes())
    assert not project.store.exists() and project.json("stats", "--cache-dir=copy")["misses"] == 1
