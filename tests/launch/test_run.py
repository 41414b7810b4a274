"""`kcache run`: its hook, its signals and what it reports."""

import random
import signal
import sys

import pytest
import typer
from cupy_programs import python
from freshness_cases import IS_A
from support import KERNEL, finish

from kcache.__main__ import plain_run
from kcache.cli.app import app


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


@pytest.mark.short
def test_a_call_of_run_that_goes_around_typer_means_the_same():
    words = "--frozen -q --quiet --record --record=a=b --record= --cache-dir --cache-dir=d"
    words = [*words.split(), "--", "--", "-", "", "--json", "--froz", "--frozen=1", "app", "app"]
    command, rng = typer.main.get_command(app()).commands["run"], random.Random(5)
    calls = [rng.choices(words, k=rng.randint(0, 6)) for _ in range(1000)]
    plain = [(call, *parsed) for call in calls if (parsed := plain_run(["run", *call]))[1]]
    assert len(plain) > 200
    for call, given, program in plain:
        parsed = command.make_context("run", call).params
        assert parsed | {"program": list(parsed["program"])} == {
            "program": program,
            "record": given.get("--record"),
            "cache_dir": given.get("--cache-dir"),
            "frozen": "--frozen" in given,
            "quiet": "--quiet" in given,
            "as_json": False,
        }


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
