"""nvcc, gcc and g++ as processes: what hits, and that their callers can't tell."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from command_runs import (
    BYPASS,
    COMPILE,
    FUNCTION,
    HIT,
    MISS,
    PROJECT,
    bare,
    needs_gcc,
    nvcc,
    run,
    same_as_bare,
)
from freshness_cases import CASES, IS_A, IS_B, ONCE, steps_of
from support import (
    KCACHE,
    KERNEL,
    A,
    B,
    children,
    cpu_ticks,
    finish,
    is_running,
    node,
    value_in,
    wait_until,
)
from users import ALICE

pytestmark = needs_gcc

# Opening a FIFO blocks the compiler until the test lets it go on.
WAITS = '#include "gate.h"\nint f(void) { return 1; }\n'
NINJA = (
    "rule cc\n  command = gcc -MD -MF $out.d -c $in -Iinc\n  depfile = $out.d\nbuild f.o: cc f.c\n"
)


@pytest.fixture(autouse=True)
def files(project):
    project.write(PROJECT)


@pytest.mark.short
def test_a_hit_writes_what_the_compiler_would_and_an_edit_is_named(project):
    project.write({"f.c": f"#warning mind this\n{FUNCTION}"})
    script, outputs = f"umask 027; {COMPILE} -MD", ("f.o", "f.d")
    assert [same_as_bare(project, script, *outputs).counts for _ in "12"] == [MISS, HIT]
    assert [x["state"] for x in project.json("inspect", "--misses")["misses"]] == ["built"]
    project.write({"inc/v.h": f"#define V {B}\n"})
    (stale,) = project.json("inspect", "inc/v.h", status=None)["entries"]
    assert stale["state"] == "stale" and f"+#define V {B}" in stale["changes"][0]["diff"]
    assert same_as_bare(project, script, *outputs).reasons == ["header inc/v.h changed"]
    assert project.json("prune", "--stale")["removed"] == 1
    assert run(project, f"{script} -O2").reasons == ["option -O2 added"]
    assert project.json("stats")["clients"]["commands"] == {"hits": 1, "misses": 3, "bypassed": 0}


@pytest.mark.long
@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("gcc", f"{shutil.which('gcc')} -c f.c -Iinc"),
        ("ninja", "ninja -j1 >/dev/null"),
        ("ccache", f"CCACHE_RECACHE=1 CCACHE_DIR=../ccache ccache {COMPILE}"),
        ("awk", f"awk 'BEGIN {{ \"{COMPILE}\" | getline }}'"),
    ],
)
def test_it_is_served_however_it_was_started(project, program, script):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    project.write({"build.ninja": NINJA})
    assert [same_as_bare(project, script, "f.o").counts for _ in "12"] == [MISS, HIT]


def test_a_hit_is_new_and_replaces_its_output_whole(project):
    run(project, COMPILE)
    os.link("f.o", "kept")
    Path("kept").write_text("open in another process")
    os.utime("f.o", (1, 1))
    assert run(project, COMPILE).counts == HIT
    assert time.time() - os.stat("f.o").st_mtime < 60 and value_in(Path("f.o").read_bytes()) == A
    assert Path("kept").read_text() == "open in another process"
    assert sorted(os.listdir()) == ["f.c", "f.o", "inc", "kept"]


def test_a_program_that_is_linked_in_one_step_follows_its_libraries(project):
    project.write({"main.c": "int f(void); int main(void) { return f() % 100; }", "first/x": ""})
    library = f"{COMPILE} && ar rcsD libf.a f.o"
    script = "gcc main.c -Lfirst -L. -lf -o main; ./main; echo $?"
    bare(project, library)
    assert [same_as_bare(project, script, "main").counts for _ in "12"] == [MISS, HIT]
    project.write({"inc/v.h": f"#define V {B}\n"})
    bare(project, library.replace("libf", "first/libf"))
    result = same_as_bare(project, script, "main")
    assert result.stdout == f"{B % 100}\n" and "first/libf.a is new" in result.reasons[0]


def test_a_precompiled_header_and_an_options_file_are_inputs(project):
    project.write({"f.c": "int f(void) { return V; }", "options": "-include inc/v.h"})
    script = "gcc -c f.c @options"
    run(project, script)
    project.write({"other.h": IS_B})
    bare(project, "gcc other.h -o inc/v.h.gch")
    assert [run(project, script).counts for _ in "12"] == [MISS, HIT]
    assert value_in(Path("f.o").read_bytes()) == B
    project.write({"options": f"-DV={A}"})
    assert run(project, script).counts == MISS and value_in(Path("f.o").read_bytes()) == A


def test_another_assembler_on_path_is_noticed(project):
    run(project, COMPILE)
    project.write({"bin/as": f'#!/bin/sh\necho mine >&2; exec {shutil.which("as")} "$@"'})
    os.chmod("bin/as", 0o755)
    for _ in "12":
        result = same_as_bare(project, f"PATH=$PWD/bin:$PATH {COMPILE}", "f.o")
        assert (result.stderr, result.counts) == ("mine\n", BYPASS)


def test_another_linker_on_path_and_an_object_named_like_a_temporary_are_noticed(project):
    project.write({"main.c": "int f(void); int main(void) { return f() % 100; }"})
    script = "gcc main.c ccsolver.o -o main 2>&1; ./main; echo $?"
    for value in (A, B):
        bare(project, f"{COMPILE} -D'f(x)=f(x) {{ return {value}; }} int g(x)' -o ccsolver.o")
        assert same_as_bare(project, script, "main").counts == MISS
    os.mkdir("bin")
    os.symlink("/bin/false", "bin/ld")
    same_as_bare(project, "PATH=$PWD/bin:$PATH gcc main.c ccsolver.o -o main 2>&1; echo $?")


def test_a_file_that_the_compiler_would_write_in_place_keeps_its_mode_and_links(project):
    run(project, f"{COMPILE} -MD")
    os.chmod("f.d", 0o600)
    assert run(project, f"{COMPILE} -MD").counts == HIT and os.stat("f.d").st_mode & 0o777 == 0o600
    os.link("f.d", "other")
    assert run(project, f"{COMPILE} -MD").counts == BYPASS


@pytest.mark.parametrize(("code", "counts"), [("#include <stddef.h>", HIT), ("int g(void);", MISS)])
def test_a_precompiled_header_moves_only_if_it_is_temporary_and_has_no_code(project, code, counts):
    script = f"d=$(mktemp -d); echo '{code}' >$d/h.h; gcc $d/h.h -o $d/h.h.gch"
    assert [run(project, script).counts for _ in "12"] == [MISS, counts]


def test_copies_of_a_header_are_one_to_pragma_once_only_while_they_are_of_one_age(project):
    head = '#include "a.h"\n#include "b.h"\n#ifdef TWICE\nint twice;\n#endif\n'
    project.write({"f.c": head, "a.h": ONCE, "b.h": ONCE})
    for age, counts in [(1, MISS), (2, MISS), (1, HIT)]:
        os.utime("a.h", (1, 1))
        os.utime("b.h", (age, age))
        assert same_as_bare(project, COMPILE, "f.o").counts == counts


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        ("gcc --version; gcc -E f.c -Iinc; gcc -print-prog-name=cc1; gcc -shared old.o", (0, 0, 0)),
        (f"{COMPILE} -S", BYPASS),
        (f"{COMPILE} -fstack-usage", BYPASS),
        (f"{COMPILE} -o /dev/null", BYPASS),
        ("gcc -xc - -c -Iinc -o f.o <f.c", BYPASS),
        ("gcc -c f.c 2>&1; echo $?", BYPASS),
        (f"echo | {COMPILE} -include /dev/stdin", BYPASS),
        (f"{COMPILE} -o f.c 2>&1; cat f.c", BYPASS),
        (f"{COMPILE} >&-", BYPASS),
        ("p=$PWD; mkdir x; cd x; rmdir ../x; gcc -c $p/f.c -I$p/inc -o $p/f.o", BYPASS),
        ("gcc -c gone.c 2>&1; echo $?", BYPASS),
        (f"{COMPILE} -o gone/f.o 2>&1 | sed s/cc.......s//", BYPASS),
        (f"{COMPILE} '-Df=g(void) {{ return *__TIME__; }} int h'", BYPASS),
        (f"{COMPILE} '-Df=g(void) {{ return *__TIMESTAMP__; }} int h'", BYPASS),
        ("clang --version; clang -c f.c -Iinc", BYPASS),
    ],
)
def test_what_is_not_cached_runs_untouched(project, script, counts):
    if "clang" in script and not shutil.which("clang"):
        pytest.skip("needs clang")
    bare(project, f"{COMPILE} -o old.o")
    assert same_as_bare(project, script).counts == counts
    assert not project.entry_files()


def test_an_audit_fails_on_a_miss_and_only_a_strict_one_on_a_bypass(project):
    assert "f.c@gcc" in run(project, COMPILE, "--audit", status=1).stderr
    run(project, COMPILE, "--audit", "--strict")
    run(project, f"{COMPILE} -O1", "--audit", "--strict", "--allow=gcc")
    run(project, f"{COMPILE} -S", "--audit")
    assert "--allow gcc" in run(project, f"{COMPILE} -S", "--audit", "--strict", status=1).stderr
    assert run(project, COMPILE, env={"KCACHE_CLIENTS": "native"}).counts == (0, 0, 0)
    assert run(project, COMPILE, env={"KCACHE_CLIENTS": "commands"}).counts == HIT


def test_a_frozen_miss_compiles_with_a_warning_and_stores_nothing(project):
    assert "kcache is frozen" in run(project, COMPILE, "--frozen").stderr
    assert value_in(Path("f.o").read_bytes()) == A and not project.entry_files()
    project.run("warm", "--misses", "--strict")
    assert run(project, COMPILE, "--frozen", "--strict").counts == HIT


@pytest.mark.parametrize(
    ("code", "flags", "is_shown"),
    [
        ("#warning here", "-MD", False),
        ("int g(void) { return sizeof __FILE__; }", "", True),
        ("int g(void) { return __builtin_strlen(__builtin_FILE()); }", "-O2", True),
        ("", "-g", True),
        ('#include "@ROOT/inc/v.h"', "", True),
    ],
)
def test_a_moved_project_hits_unless_its_result_shows_the_path(project, code, flags, is_shown):
    project.write({"f.c": f"{FUNCTION}{code}\n".replace("@ROOT", str(project.root))})
    script, env = (
        f"gcc -c $PWD/f.c -I$PWD/inc {flags}",
        node("../home") | {"KCACHE_DIR": project.store},
    )
    run(project, script, env=env)
    os.chdir(shutil.copytree(project.root, project.root.with_name("a-copy-with-a-longer-name")))
    result = same_as_bare(project, script, *["f.o", "f.d"][: 1 + ("-MD" in flags)], env=env)
    assert result.counts == (MISS if is_shown else HIT)


def test_a_source_in_a_random_temporary_folder_hits_even_with_debug_information(project):
    script = "d=$(mktemp -d); cp f.c inc/v.h $d; sleep .02; gcc -g -c $d/f.c -o $(mktemp)"
    env = node("../home") | {"KCACHE_DIR": project.store}
    assert [run(project, script, env=env).counts for _ in "12"] == [MISS, HIT]


def test_a_terminal_gets_its_colours(project):
    project.write({"f.c": "#warning here\n"})

    def on_a_terminal(*command):
        ours, theirs = pty.openpty()
        subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            return terminal.read(1 << 16)

    run(project, COMPILE)
    expected = on_a_terminal(*COMPILE.split())
    assert b"\x1b[" in expected
    for _ in ("miss", "hit"):
        assert on_a_terminal(*KCACHE, "run", "--", *COMPILE.split()) == expected
    assert project.json("stats")["hits"] == 1


def test_ranks_compile_once(project):
    project.write(
        {"f.cpp": "#include <regex>\nbool f(const char* x) { return !std::string(x).empty(); }"}
    )
    result = run(project, "for n in 1 2 3 4; do g++ -c f.cpp -o $n.o & done; wait")
    assert result.counts == (3, 1, 0)
    assert len({Path(f"{n}.o").read_bytes() for n in "1234"}) == 1


def front_end_below(project, process):
    """Return the ids of the traced driver and its front end, once both run."""
    drivers = (pid for pid in children(process.pid) if pid not in project.proxies())
    found = ((x, pid) for x in drivers for pid in children(x) if pid not in project.proxies())
    return next(found, None)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_compiler_as_without_kcache(project, number):
    project.write({"f.c": WAITS})
    os.mkfifo("gate.h")
    process = project.start("run", "--", *COMPILE.split(), start_new_session=True)
    driver, _ = wait_until(lambda: front_end_below(project, process))
    process.send_signal(number)
    assert process.wait(10) == -number
    wait_until(lambda: not is_running(driver))
    os.killpg(process.pid, signal.SIGKILL)  # the front end, which gcc leaves behind too
    process.communicate()
    os.unlink("gate.h")
    project.write({"gate.h": ""})
    assert not project.entry_files() and run(project, COMPILE).counts == MISS


@pytest.mark.long
def test_a_stopped_compile_holds_up_no_other(project):
    project.write({"f.cpp": "#include <regex>"})
    stopped = project.start("run", "--", "g++", "-c", "f.cpp", start_new_session=True)
    wait_until(lambda: front_end_below(project, stopped))
    os.killpg(stopped.pid, signal.SIGSTOP)
    assert run(project, "timeout 30 g++ -c f.cpp -o other.o").counts == MISS
    os.killpg(stopped.pid, signal.SIGCONT)
    finish(stopped)


def test_a_header_that_changes_during_the_compile_is_not_stored(project):
    project.write({"f.cpp": f"{FUNCTION}#include <regex>\n"})
    process = project.start("run", "--", "g++", "-c", "f.cpp", "-Iinc")
    front_end = wait_until(lambda: front_end_below(project, process))[1]
    wait_until(lambda: cpu_ticks(front_end) > 5)  # by when it has read the header
    project.write({"inc/v.h": f"#define V {B}\n"})
    finish(process)
    assert value_in(Path("f.o").read_bytes()) == A and not project.entry_files()
    assert project.json("stats")["uncacheable"] == {"changed input": 1}


@pytest.mark.skipif(os.geteuid(), reason="needs root, to act as another user")
def test_another_users_object_is_not_used(project):
    run(project, COMPILE)
    (entry,) = project.entry_files()
    assert not entry.stat().st_mode & 0o022
    os.chown(entry, ALICE, -1)
    result = run(project, COMPILE)
    assert result.counts == MISS and "code for the host" in result.stderr


@pytest.mark.long
@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("mode", "moved"), [("-cubin", HIT), ("-ptx", HIT), ("-fatbin", MISS), ("-dc", MISS)]
)
def test_nvccs_hash_of_the_path_is_never_another_folders(project, mode, moved):
    hidden = "namespace { __global__ void hidden() {} }\nvoid run() { hidden<<<1, 1>>>(); }"
    project.write({"k.cu": f"{IS_A}{KERNEL}{hidden * (mode != '-dc')}"})
    steadied = "sed -i 's/tmpxft_[0-9a-f]*/tmpxft_00000000/g' out"
    script = f"{nvcc()} -arch=sm_90 {mode} k.cu -o out && {steadied}"
    assert run(project, script).counts == MISS
    os.chdir(shutil.copytree(project.root, project.root.with_name("copy")))
    assert same_as_bare(project, script, "out").counts == moved


@pytest.mark.nvcc
@pytest.mark.long
@pytest.mark.parametrize("mode", ["-fatbin -Xfatbin=-compress-all", "-ptx"])
def test_a_path_that_a_packages_header_gives_to_device_code_is_noticed(project, mode):
    header = "__device__ const char* here(const char* f = __builtin_FILE()) { return f; }"
    source = "#include <here.h>\n__global__ void k(const char** o) { *o = here(); }"
    project.write({"site-packages/here.h": header, "a/k.cu": source, "b/k.cu": source})
    for name in "ab":
        script = f"{nvcc()} -arch=sm_90 {mode} -I$PWD/site-packages $PWD/{name}/k.cu -o out"
        assert same_as_bare(project, script, "out").counts == MISS


@pytest.mark.long
@pytest.mark.nvcc
def test_nvcc_makes_a_library_for_several_targets_and_allow_still_names_it(project):
    project.write({"k.cu": f'{IS_A}{KERNEL}extern "C" int seven() {{ return 7; }}'})
    targets = " ".join(f"-gencode arch=compute_{n},code=sm_{n}" for n in (80, 90))
    libraries = Path(nvcc()).parent.parent / "lib"  # which the wheel's nvcc does not search
    script = f"{nvcc()} {targets} -t2 -shared -Xcompiler -fPIC -L{libraries} k.cu -o k.so"
    assert run(project, script, "--audit", "--strict", "--allow=nvcc").counts == MISS
    built = Path("k.so").read_bytes()
    os.unlink("k.so")
    assert run(project, script, "--audit", "--strict").counts == HIT
    assert Path("k.so").read_bytes() == built


@pytest.mark.nvcc
@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_the_freshness_cases_through_nvcc(project, name):
    script = f"{nvcc()} -arch=sm_90 -cubin src/k.cu {shlex.join(CASES[name].options.split())}"
    script = f"rm -f k.cubin; {script}; touch k.cubin"
    for folder in re.findall(r"-I([abc])\b", CASES[name].options):
        os.makedirs(folder, exist_ok=True)  # gcc does not search a folder that is missing
    for _, is_cached in steps_of(CASES[name], project.root):
        counts = same_as_bare(project, script, "k.cubin").counts
        # A command takes a header byte for byte, and one that is probed as if it were read.
        if (
            is_cached
            and counts != BYPASS
            and name not in ("unused or resaved", "only probed, then edited")
        ):
            assert counts == HIT
