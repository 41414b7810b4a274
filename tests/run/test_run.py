"""`kcache run`: its hook, its signals and what it reports."""

import json
import signal
import sys

import pytest
from cupy_programs import python
from freshness_cases import IS_A
from support import KCACHE, KERNEL, finish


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


def test_a_python_with_no_kcache_is_told_so_when_it_imports_cupy(project):
    project.run("-m", "venv", "--without-pip", "bare", program=[sys.executable])
    project.write(dict.fromkeys(["cupy/__init__.py", "cupy/cuda/__init__.py"], ""))
    project.write({"cupy/cuda/compiler.py": ""})
    command, env = ("--", "bare/bin/python", "-c"), {"PYTHONPATH": ""}
    assert not project.run("run", *command, "pass", env=env).stderr
    said = project.run("run", *command, "import cupy.cuda.compiler", env=env).stderr
    assert said.count("has no kcache") == 1
    frozen = project.run(
        "run", "--frozen", *command, "import cupy.cuda.compiler", env=env, status=None
    )
    assert frozen.returncode == 1 and "can't run frozen" in frozen.stderr


def test_a_bad_setting_below_the_run_costs_a_warning(project):
    _, *program = python("import cupy; print('ran')", "")
    result = project.run("run", "--", "env", "KCACHE_TIMEOUT=junk", *program)
    assert result.stdout == "ran\n" and result.stderr.count("warning: KCACHE_TIMEOUT") == 1


def test_the_flags_after_the_command_are_the_commands(project):
    result = project.run("run", "--frozen", "sh", "-c", "echo $0", "--json", status=1)
    assert result.stdout == "--json\n"
    assert not project.run("run", "--cache-dir", "s", "absent", "--json", status=127).stdout


def test_an_audit_reports_as_json_on_stderr(project):
    program = python(f"nvrtc({IS_A + KERNEL!r}); print('mine')")
    failed = project.run("run", "--audit", "--json", *program, status=1)
    assert failed.stdout == "mine\n"
    assert [miss["name"] for miss in json.loads(failed.stderr.splitlines()[0])["misses"]] == [
        "k@main"
    ]
    passed = project.run("run", "--audit", "--json", *program)
    report = json.loads(passed.stderr)
    assert (passed.stdout, report["misses"], report["error"]) == ("mine\n", [], None)


def test_a_flag_does_not_change_the_commands_variables(project, monkeypatch):
    monkeypatch.delenv("KCACHE_DIR")
    plain, quiet = (
        project.run("run", *flags, "--", "env", program=KCACHE).stdout.splitlines()
        for flags in ((), ("--quiet",))
    )
    differing = {line.partition("=")[0] for line in {*plain} ^ {*quiet}}
    assert differing == {"KCACHE_RUN_STARTED", "KCACHE_RUN_COMMANDS"}  # a time, and a process id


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


def test_a_warning_does_not_hide_a_recording_that_failed(project):
    both = "from kcache.ipc.run_state import *; set_flag(LOST_A_CALL); set_flag(LOST_A_RECORD)"
    result = project.run("run", "--record=r.jsonl", "--", sys.executable, "-c", both, status=1)
    assert "could not be written to the recording" in result.stderr
