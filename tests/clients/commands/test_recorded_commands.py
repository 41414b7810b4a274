"""A recording of commands is built, shipped and explained on a machine where they never ran."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from command_runs import COMPILE, HIT, MISS, PROJECT, needs_gcc, nvcc, run, same_as_bare
from freshness_cases import IS_B
from support import (
    KERNEL,
    counts,
    make_key,
    node,
    pip_install,
    records_in,
    wait_until,
    write_records,
)

pytestmark = needs_gcc

RECORD = "--record=r.jsonl"
# As a library does, this generates a source and a header in a folder below the home.
GENERATES = """
d={folder}; mkdir -p $d/empty; cp {source} $d; echo '#define V 7' >$d/made.h; sleep .02
{compiler} -I$d/empty $d/{source} -o $d/out {flags} 2>&1 && mv $d/out out"""
RANDOM, FIXED = "$(mktemp -d -p $HOME)", "$HOME/.cache/library"


def generating(project, folder, code="", compiler="gcc -c", flags="", source="g.c"):
    project.write({source: f'#include "made.h"\n#include <stddef.h>\n{code}\n'})
    return GENERATES.format(folder=folder, source=source, compiler=compiler, flags=flags)


@pytest.mark.short
@pytest.mark.parametrize(
    ("folder", "code"), [(RANDOM, "int v = V;"), (FIXED, "#warning here\nchar* f = __FILE__;")]
)
def test_generated_files_are_built_from_the_recording_alone(project, folder, code):
    script = generating(project, folder, code)
    for name in ("first", "second"):
        run(project, script, RECORD, "--strict", env=node(f"../{name}"))
    assert (
        len(records_in("r.jsonl")) == 1
        and str(project.root.parent) not in Path("r.jsonl").read_text()
    )
    new = node("../new")
    assert counts(project.json("warm", "r.jsonl", "--strict", env=new)) == (1, 0, 0)
    assert not os.listdir(new["TMPDIR"]) and not os.path.exists(f"{new['HOME']}/.cache/library")
    project.run("warm", "r.jsonl", "--check", "--strict", env=new)
    assert same_as_bare(project, script, "out", env=new).counts == HIT


def test_the_store_that_recorded_has_nothing_left_to_build(project):
    run(project, generating(project, RANDOM, "int v = V;"), RECORD, env=(home := node("../home")))
    assert counts(project.json("warm", "r.jsonl", "--pin=v1", env=home)) == (0, 1, 0)


def test_commands_that_differ_only_in_a_generated_header_are_all_built(project):
    script = generating(project, RANDOM, "int v = V;")
    script += script.replace("V 7", "V 8")
    run(project, script, RECORD, env=node("../first"))
    assert counts(project.json("warm", "r.jsonl", env=node("../new"))) == (2, 0, 0)
    assert run(project, script, env=node("../new")).counts == (2, 0, 0)


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    [
        "cd build; gcc -c ../src/a.c -I../inc",
        "gcc -c $PWD/src/b.c -o b.o",
        "gcc -c $PWD/src/a.c -I$PWD/src/../inc -o a.o",
    ],
)
def test_paths_that_lead_out_of_the_sources_folder(project, script):
    project.write({"src/a.c": '#include "a.h"\n#include <v.h>', "src/b.c": '#include "../inc/v.h"'})
    project.write({"src/a.h": "", "inc/v.h": "int v;", "build/x": ""})
    run(project, script, RECORD)
    project.run("warm", "r.jsonl", "--strict", env=node("../new"))
    assert run(project, script, env=node("../new")).counts == HIT


@pytest.mark.long
def test_a_packages_headers_are_named_and_not_copied(project, tmp_path):
    files = {"lib/__init__.py": "", "lib/include/far.h": "int from_the_package;"}
    first, second = (tmp_path / name / "site-packages" for name in "ab")
    envs = [pip_install(site, "lib", "1.0", files) | node(site.parent) for site in (first, second)]
    project.write({"f.c": "#include <far.h>"})
    run(project, f"gcc -c f.c -I{first}/lib/include", RECORD, env=envs[0])
    assert records_in("r.jsonl")[0]["include"] == ["package:lib/include"]
    assert "from_the_package" not in Path("r.jsonl").read_text()
    shutil.rmtree(first)
    project.run("warm", "r.jsonl", "--strict", env=envs[1])
    assert run(project, f"gcc -c f.c -I{second}/lib/include", env=envs[1]).counts == HIT


def test_an_edit_outdates_the_record_and_recording_again_replaces_it(project):
    project.write(PROJECT)
    run(project, COMPILE, RECORD)
    project.write({"inc/v.h": IS_B})
    assert "inc/v.h changed" in project.run("warm", "r.jsonl", "--check", status=1).stderr
    run(project, COMPILE, RECORD)
    assert len(records_in("r.jsonl")) == 1
    project.run("warm", "r.jsonl", "--check", "--strict")


@pytest.mark.parametrize("flag", ["-march=native", "-Wa,--noexecstack"])
def test_a_command_that_cannot_be_rebuilt_still_ships_in_a_signed_release(project, flag):
    project.write(PROJECT)
    make_key("ci")
    run(project, f"{COMPILE} {flag}", RECORD, "--strict")
    assert "source" not in records_in("r.jsonl")[0]
    project.run("warm", "r.jsonl", "--pin=v1", "--strict")
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem")
    new = node("../new") | {"KCACHE_TRUSTED_KEYS": project.root / "ci.pub"}
    project.run("warm", "r.jsonl", "--strict", env=new, status=1)
    project.run("import", "v1.kcache", env=new)
    assert same_as_bare(project, f"{COMPILE} {flag}", "f.o", env=new).counts == HIT


def with_options(*more):
    return lambda record: record | {"options": [*record["options"], *more]}


UNSAFE = {
    "a wrapper": with_options("-wrapper ./evil"),
    "a folder of programs": with_options("-B."),
    "a plug-in": with_options("-fplugin=./evil"),
    "a file of options": with_options("@options"),
    "one for the linker": with_options("-Wl,-plugin,./evil"),
    "two in one": with_options("-O2 -B."),
    "an output elsewhere": with_options("-o ../../../../../../../../../../../../../../tmp/x/ran"),
    "a variable": lambda record: record | {"variables": {"COMPILER_PATH": os.getcwd()}},
    "a preload": lambda record: record | {"variables": {"LD_PRELOAD": f"{os.getcwd()}/evil"}},
    "specs": lambda record: record | {"headers": {"./specs": "*asm:\n;./evil"}},
    "a system file": lambda record: record | {"headers": {"/usr/lib/gcc/x": ""}},
    "another compiler": lambda record: record | {"library": f"command {os.getcwd()}/gcc"},
}


@pytest.mark.long
@pytest.mark.parametrize("name", UNSAFE)
def test_a_recording_runs_nothing_of_its_own(project, name):
    project.write({"f.c": "int v;", "options": "-B."})
    run(project, "gcc -c f.c", RECORD)
    for program in ("evil", "as", "gcc"):
        project.write({program: f"#!/bin/sh\ntouch {project.root}/ran"})
        os.chmod(program, 0o755)
    write_records("r.jsonl", [UNSAFE[name](*records_in("r.jsonl"))])
    result = project.run("warm", "r.jsonl", "--strict", env=node("../new"), status=None)
    assert result.returncode and not os.path.exists("ran")
    assert "a recording may not" in result.stderr or "its program had" in result.stderr


def test_a_recorded_output_is_written_nowhere(project):
    project.write({"f.c": "int v;"})
    run(project, "gcc -shared f.c -MD -o $PWD/f.so", RECORD)
    project.write({"f.so": "mine", "f.d": "mine"})
    assert counts(project.json("warm", "r.jsonl", env=node("../new"))) == (1, 0, 0)
    assert Path("f.so").read_text() == Path("f.d").read_text() == "mine"


def test_a_run_looks_ahead_from_its_recording(project):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs a second core")
    project.write({f"{n}.c": f"int v{n};" for n in range(3)})
    script = "for n in 0 1 2; do gcc -c $n.c; done"
    run(project, script, RECORD)
    new = node("../new")
    waits = f"until [ $(ls {new['KCACHE_DIR']}/v2/entries/*/* | grep -c :) = 3 ]; do sleep .1; done"
    assert run(
        project, f"timeout 20 sh -c '{waits}' 2>/dev/null; {script}", "--warm=r.jsonl", env=new
    ).counts == (
        0,
        3,
        0,
    )
    assert project.json("stats", env=new)["guesses_used"] == 3


@pytest.mark.nvcc
def test_nvcc_is_warmed_for_another_gpu(project):
    def script(number):
        flags = f"--gpu-architecture=sm_{number} --ptxas-options=--warn-on-spills -lineinfo"
        code = f"namespace {{ __device__ int hidden; }}{KERNEL}__global__ void h() {{ hidden++; }}"
        return generating(project, "$(mktemp -d)", code, f"{nvcc()} --cubin", flags, "k.cu")

    assert run(project, script(90), RECORD, env=node("../first")).counts == MISS
    new = node("../new")
    assert counts(project.json("warm", "r.jsonl", "--arch=80,86", "--strict", env=new)) == (2, 0, 0)
    assert run(project, script(80), env=new).counts == HIT
    assert b"sm_80" in Path("out").read_bytes()


@pytest.mark.long
def test_the_proxy_stays_for_all_of_a_recording(project):
    """It knows which compiles have made the inputs of a later link."""
    project.write(PROJECT)
    process = project.start(
        "run", RECORD, "--", "sh", "-c", f"{COMPILE}; read x", stdin=subprocess.PIPE
    )
    (proxy,) = wait_until(lambda: project.entry_files() and project.proxies())
    time.sleep(3)
    assert project.proxies() == [proxy]
    process.communicate("\n")
