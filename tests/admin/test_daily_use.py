"""What `warm`, `inspect`, `stats` and `prune` tell someone who uses little else."""

import json
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, A, B, named_commands, unwrapped

HOW = "`kcache run -- COMMAND`, after `kcache enable`"


def states(result):
    return sorted((entry["name"], entry["state"]) for entry in result["entries"])


@pytest.fixture
def two_kernels(project):
    """k.cu includes include/v.h through another header, and other.cu has a v.h of its own."""
    kernels = '[[kernel]]\nsource = "k.cu"\ninclude = "include"\n[[kernel]]\nsource = "o/other.cu"'
    project.write({"kcache.toml": f'[defaults]\narch = "sm_90"\n{kernels}'})
    project.write({"k.cu": "#include <w.h>" + KERNEL, "o/other.cu": '#include "v.h"' + KERNEL})
    project.write({"include/w.h": '#include "v.h"'})
    project.write(dict.fromkeys(["include/v.h", "o/v.h"], f"#define V {A}"))
    project.run("warm")


def test_inspect_shows_what_is_stale_in_the_project(project, two_kernels, monkeypatch):
    project.write({"../elsewhere/x.cu": "int a;"})
    project.run("build", "../elsewhere/x.cu", "--arch=90")
    project.write({"../elsewhere/x.cu": "int b;", "include/v.h": f"#define V {B}"})
    for subject in ([], ["kcache.toml"], ["."]):
        shown = project.json("inspect", *subject)
        assert states(shown) == [("k", "stale")] and not shown["misses"]
    assert f"+#define V {B}" in project.run("inspect").stdout
    project.run("warm")
    monkeypatch.chdir("o")
    assert project.json("inspect")["counts"] == {"fresh": 2, "stale": 0, "unknown": 0, "missing": 0}
    assert len(project.json("inspect", "--arch=80")["misses"]) == 2
    monkeypatch.chdir("../../elsewhere")  # which has no manifest
    assert states(project.json("inspect")) == [("x", "stale")]


def test_inspect_shows_the_entries_that_include_a_header(project, two_kernels):
    assert states(project.json("inspect", "o/v.h")) == [("other", "fresh")]
    project.write({"include/v.h": f"#define V {B}", "unused.h": ""})
    assert states(project.json("inspect", "include/v.h")) == [("k", "stale")]
    project.run("warm")
    assert states(project.json("inspect", "include/v.h")) == [("k", "fresh")]
    Path("include/w.h").unlink()
    assert states(project.json("inspect", "include/w.h")) == [("k", "stale")]
    project.run("inspect", "unused.h", status=1)


def test_it_says_if_no_program_has_used_a_fresh_entry(project):
    project.with_header()
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "sm_90"\ninclude = "."'})
    said = [project.run("warm", *flags).stdout for flags in (["-q"], [], [])]
    assert [HOW in unwrapped(each) for each in said] == [False, True, False]
    app = python("raw_module(open('k.cu').read(), '-I' + os.getcwd())")
    for value in (A, B):
        project.with_header(value)
        project.run("build", "k.cu", "--arch=90", "-I.")
        for subject in ([], ["k.cu"], ["v.h"]):
            assert HOW in unwrapped(project.run("inspect", *subject).stdout)
        project.run("run", *app)
        project.run("build", "k.cu", "--arch=90", "-I.")
        assert not project.json("inspect", "k.cu")["unused"]


def test_only_what_a_lookup_has_spared_counts_as_saved(project):
    project.with_header()
    built = sum(project.json("warm")["kernels"][0]["seconds"] for _ in range(3))
    stats = project.json("stats")
    assert (stats["hits"], stats["seconds_saved"], stats["seconds_compiling"]) == (0, 0, built)
    assert project.json("list")["entries"][0]["hits"] == 0
    metric = f'kcache_compile_seconds_total{{store="{project.store}"}} {built}\n'
    assert metric in project.run("stats", "--prometheus").stdout
    project.run("build", "k.cu", "--arch=90")
    assert project.json("stats")["seconds_saved"] == built


def test_a_thread_that_waits_for_anothers_compile_saves_no_time(project):
    slow = "".join(f"__global__ void k{n}(double* x) {{ *x = sin(*x); }}" for n in range(60))
    body = (
        f"from concurrent.futures import *; list(ThreadPoolExecutor().map(nvrtc, [{slow!r}] * 2))"
    )
    project.run("run", "--report=r.json", *python(body))
    report = json.loads(Path("r.json").read_text())
    assert report["hits"] == 1 and report["seconds_saved"] < report["compile_seconds"] / 2


def test_prune_by_name_and_client_removes_just_those(project, two_kernels):
    project.run("run", *python("nvrtc('__global__ void k() {}')"))
    project.run("build", "k.cu", "-Iinclude", "--arch=80")
    project.run("warm", "--pin=v1")

    def removed(*flags):
        return project.json("prune", *flags, env={"KCACHE_MAX_SIZE": 0})["removed"]

    assert removed("--client=triton") == removed("--name=k", "--older-than=1d") == 0
    assert removed("--name=k", "--dry-run") == 2
    assert removed("--name=k@*", "--client=CuPy") == 1
    assert removed("--name=other", "--unpin=v1") == 1
    assert [entry["name"] for entry in project.json("list")["entries"]] == ["k", "k"]
    for flags in (["--name="], ["--name=k", "--all"], ["--client=cupy", "--cupy-cache"]):
        project.run("prune", *flags, status=2)


@pytest.mark.parametrize(
    ("typed", "status", "advised"),
    [
        ("run app.py -x", 127, "run -- python app.py -x"),
        ("run -- ./app.py", 126, "run -- python ./app.py"),
        ("run solver", 127, "run -- ./solver"),
        ("warm app.py", 2, "run --record app.jsonl -- python app.py"),
        ("warm", 2, "warm app.jsonl"),
        ("run --record -- python app.py", 2, "run --record PATH -- COMMAND"),
        ("run --report --audit -- python app.py", 2, "run --report PATH -- COMMAND"),
    ],
)
def test_a_slip_is_told_what_to_type(project, typed, status, advised):
    project.write({"app.py": "", "solver": ""})
    assert advised.split() in named_commands(project.run(*typed.split(), status=status).stderr)
    assert sorted(path.name for path in project.root.iterdir()) == ["app.py", "solver"]


def test_a_gpus_name_is_a_target(project):
    project.with_header()
    built = project.json("warm", "--arch=H100,a100-sxm4-80gb", "--arch=RTX 4090")["kernels"]
    assert [each["arch"] for each in built] == ["sm_90", "sm_80", "sm_89"]
