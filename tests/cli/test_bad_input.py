"""No traceback, no raw escape and no runaway memory, whatever the bytes and the streams."""

import json
import os
import random
import resource
import sys
from pathlib import Path

import pytest
from freshness_cases import IS_A
from support import KERNEL, counts

from kcache.cli.app import main

HEAD = '{"format": "kcache-recording", "version": 1}\n'
ESCAPE = "\x1b[31m"


def at_most(mebibytes):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (mebibytes << 20,) * 2)


@pytest.mark.parametrize("command", [("warm", "big.jsonl"), ("run", "--record=big.jsonl", "true")])
def test_a_recording_over_the_limit_is_refused_unread(project, command):
    project.write({"big.jsonl": HEAD})
    os.truncate("big.jsonl", 1100 << 20)
    assert "limit of 1,024 MiB" in project.run(*command, status=2, preexec_fn=at_most(300)).stderr
    assert os.path.getsize("big.jsonl") == 1100 << 20


@pytest.mark.parametrize("start", ["", '#line 1 "k.cu"\r\n'])
def test_the_cells_of_a_matrix_share_their_source(project, start):
    project.with_matrix(400)
    project.write({"k.cu": start + KERNEL + "// filler\n" * 100_000})
    assert project.json("warm", "--check", status=1, preexec_fn=at_most(300))["missing"] == 400


@pytest.mark.parametrize("comment", ["/*%s*/", "//%s"])
def test_a_long_comment_takes_little_memory(project, comment):
    project.write({"k.cu": comment % ("x?" * 5_000_000) + f"\n{IS_A}{KERNEL}"})
    script = "from kcache.tools.nvrtc.pch.leading_includes import split, Hints, Request;"
    script += "split(Request(open('k.cu').read(), (), '', ''), Hints())"
    project.run("-c", script, program=[sys.executable], preexec_fn=at_most(200))


@pytest.mark.parametrize("fd", [0, 1, 2])
@pytest.mark.parametrize("state", ["closed", "full"])
@pytest.mark.long
def test_closed_and_full_streams(project, fd, state):
    def spoil():
        os.close(fd) if state == "closed" else os.dup2(os.open("/dev/full", os.O_RDWR), fd)

    project.write({"k.cu": "__global__ void k() { int unused; }"})
    is_lost = (fd, state) == (1, "full")
    for command in (("build", "k.cu", "--arch=90"), ("list", "--json"), ("--help",)):
        result = project.run(*command, preexec_fn=spoil, status=int(is_lost))
        assert "Exception" not in result.stderr
    project.run("build", "absent.cu", "--json", preexec_fn=spoil, status=2)
    project.run("import", "-", preexec_fn=spoil, status=1, stdin=open(os.devnull))  # noqa: SIM115


def test_odd_text_in_any_field_of_a_recording(project, capfd):
    rng = random.Random(9)
    odd = [
        "\ud800",
        "\udc9b",
        ESCAPE,
        "\0",
        f"package:{ESCAPE}/x",
        "package:\ud800",
        "é" * 300,
        "/",
    ]
    for _ in range(150):
        word = rng.choice(odd)
        fields = dict.fromkeys(
            ("name", "file", "line", "line_name", "cwd", "program", "arch"), word
        )
        fields |= {"options": [f"-DA={word}"], "include": [word], "name_expressions": [word]}
        fields |= {"headers": {word: word}, "source": f"// {word}", "cupy": word}
        line = {"source": ""} | dict(rng.sample(sorted(fields.items()), 2))
        Path("r.jsonl").write_text(HEAD + json.dumps(line) + "\n")
        assert main(["warm", "r.jsonl", "--arch=90", "--check"]) in (1, 2)
    said = "".join(capfd.readouterr())
    assert "\x1b" not in said and "\\x1b" in said


def test_escapes_in_names_and_logs_in_an_ascii_locale(project):
    name = os.fsdecode(f"é{ESCAPE}".encode() + b"\xff.cu")
    project.write({name: f'#warning {ESCAPE}é\n#include "é.h"{KERNEL}', "é.h": IS_A})
    env = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0, "KCACHE_LOG": "debug"}
    commands = [("build", name, "--arch=90"), ("list",), ("inspect", name), ("verify", "--rebuild")]
    for command in [*commands, ("inspect", name, "--log"), ("prune", "--stale", "--dry-run")]:
        result = project.run(*command, env=env, text=False)
        assert b"\x1b" not in result.stdout + result.stderr
    assert counts(project.json("build", name, "--arch=90")) == (0, 1, 0)


def test_warm_says_whose_warning_it_is_and_counts_those_of_cupy(project):
    start = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))
    warns = "__global__ void k() { int unused; }"
    lines = [{"name": name, "source": f"{warns} // {name}"} for name in ("one", "two")]
    lines += [{"source": f"{start}{warns} // {n}", "cupy_headers": True} for n in range(2)]
    options = {"options": ["--device-as-default-execution-space", "--std=c++17"]}
    Path("r.jsonl").write_text(HEAD + "".join(json.dumps(x | options) + "\n" for x in lines))
    said = project.run("warm", "r.jsonl", "--arch=90").stderr
    assert said.count("never referenced") == 2 and "2 kernels of CuPy's" in said
    assert "one for sm_90:\n" in said and "two for sm_90:\n" in said
