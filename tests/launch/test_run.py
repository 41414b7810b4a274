"""`kcache run`: its hook, its signals and what it reports."""

import signal
import sys

import pytest
from cupy_programs import python
from freshness_cases import IS_A
from support import KERNEL, finish


@pytest.mark.parametrize("flag", ["--frozen", "--record=r.jsonl"])
@pytest.mark.parametrize("arguments", [("-c", "pass"), ("-I", "-c", "import cupy")])
def test_checking_nothing_is_a_failure(project, flag, arguments):
    assert (
        "no process" in project.run("run", flag, "--", sys.executable, *arguments, status=1).stderr
    )


def test_run_keeps_sitecustomize_and_imports_nothing_early(project):
    project.write({"site/sitecustomize.py": "mine = True"})
    body = "import sys, sitecustomize as s; print(s.mine, {'cupy', 'kcache'} & sys.modules.keys())"
    assert (
        project.run("run", *python(body, ""), env={"PYTHONPATH": "site"}).stdout == "True set()\n"
    )


@pytest.mark.parametrize(
    "flags", [(), ("--frozen", "-q"), ("--record", "r.jsonl", "--cache-dir=s")]
)
def test_run_starts_a_program_without_typer(project, flags):
    traced = [sys.executable, "-X", "importtime", "-m", "kcache"]
    env = {"KCACHE_LAYERS": "layer"}
    result = project.run("run", *flags, "sh", "-c", "exit 7", program=traced, env=env, status=7)
    assert "kcache.inputs.settings" in result.stderr
    assert "typer" not in result.stderr


def test_run_says_when_the_programs_python_has_no_kcache(project):
    project.run("-m", "venv", "--without-pip", "bare", program=[sys.executable])
    result = project.run("run", "--", "bare/bin/python", "-c", "print(1)", env={"PYTHONPATH": ""})
    assert result.stdout == "1\n" and "has no kcache" in result.stderr


@pytest.mark.parametrize("flags", [(), ("--frozen",)])
@pytest.mark.short
def test_run_passes_on_status_and_signals(project, flags):
    project.run("run", *flags, "--", "sh", "-c", "exit 7", status=7)
    project.run("run", *flags, "--", "sh", "-c", "kill -SEGV $$", status=-signal.SIGSEGV)
    project.run("run", *flags, "--", "no-such-program", status=127)
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    process = project.start("run", *flags, "--", "sh", "-c", script)
    process.stdout.readline()
    process.terminate()
    finish(process, 42)


def test_a_frozen_miss_that_the_program_swallows_is_reported(project):
    body = f"try: raw_module({IS_A + KERNEL!r})\nexcept Exception: pass"
    assert "missed while frozen" in project.run("run", "-q", "--frozen", *python(body)).stderr
