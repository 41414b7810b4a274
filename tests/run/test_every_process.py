"""A check hears every process of a run, or else names the one that it could not."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import users
from cupy_programs import PRELUDE, python
from support import KERNEL, nvrtc_library, unwrapped

import kcache

CALLS_NVRTC = f"""
import ctypes, glob, time
[*map(ctypes.CDLL, glob.glob({os.path.dirname(nvrtc_library())!r} + '/libnvrtc-builtins.so*'))]
nvrtc, program = ctypes.CDLL({nvrtc_library()!r}), ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void mine() {{}}", None, 0, None, None)
assert not nvrtc.nvrtcCompileProgram(program, 0, None)
"""


def compiles(value):
    return f"nvrtc({f'#define V {value}' + KERNEL!r})\n"


def starting(*command, how=""):
    """Return a program that uses kcache, and then runs `command`."""
    return python(f"import subprocess, sys\nsubprocess.run({list(command)}, check=True, {how})")


@pytest.mark.long
@pytest.mark.skipif(os.geteuid(), reason="needs root, to start a worker as another user")
@pytest.mark.parametrize("flag", ["--audit", "--record=r.jsonl", "--frozen"])
def test_the_miss_of_a_worker_that_is_another_user_fails_a_strict_check(project, flag):
    project.write({"worker.py": CALLS_NVRTC})
    how = f"preexec_fn=lambda: __import__('users').become({users.ALICE})"
    env = {"PYTHONPATH": Path(users.__file__).parent}
    app = starting(sys.executable, "worker.py", how=how)
    project.run("run", flag, "--strict", "--report=r.json", *app, env=env, status=1)
    assert [x["name"] for x in json.loads(Path("r.json").read_text())["missed"]] == ["mine@ctypes"]


@pytest.mark.parametrize("change", [["PYTHONPATH=."], ["-u", "PYTHONPATH"]])
def test_a_python_whose_path_was_replaced_is_served(project, change):
    project.write({"step.py": PRELUDE + compiles(1) + "print(sys.path)"})
    step = ("env", *change, sys.executable, "step.py")
    audited = project.run("run", "--audit", "--", *step, status=1)
    assert "k@step" in audited.stderr  # as the drop-in names it
    assert audited.stdout == project.run(program=step).stdout


@pytest.mark.long
def test_a_process_that_lost_the_variables_is_named(project):
    project.write({"step.py": CALLS_NVRTC + "time.sleep(1)"})
    app = starting(sys.executable, "step.py", how="env={}")
    said = unwrapped(project.run("run", "--audit", "--strict", *app, status=1).stderr)
    assert "step.py` was not heard" in said and "`--allow step.py`" in said
    assert "no kernel was missing" not in project.run("run", "--audit", *app).stderr
    project.run("run", "--audit", "--strict", "--allow=step.py", *app)
    project.run("run", "--audit", "--strict", *starting("/bin/sleep", "0.3", how="env={}"))


@pytest.mark.frameworks("jax")
def test_a_framework_is_heard_unless_its_python_ignores_the_path(project):
    project.write({"step.py": "import jax"})
    audit = ("run", "--audit", "--strict", "--", "sh", "-c")
    both = f"{sys.executable} step.py && PYTHONPATH=. {sys.executable} %s step.py"
    project.run(*audit, both % "")
    assert "-E step.py` was not heard" in project.run(*audit, both % "-E", status=1).stderr


def test_a_nested_recording_fills_both(project):
    inner = (sys.executable, "-m", "kcache", "run", "--record=inner.jsonl", *python(compiles(2)))
    outer = python(compiles(1) + f"import subprocess; subprocess.run({inner}, check=True)")
    project.run("run", "--record=outer.jsonl", *outer)
    recorded = [Path(f"{name}.jsonl").read_text().count("#define V") for name in ("inner", "outer")]
    assert recorded == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize("start", ["(env -i {} step.py &); sleep 3", "env -i {} step.py enabled"])
def test_it_is_named_also_as_a_daemon_or_with_the_c_library_loaded(project, start):
    hook = os.path.join(kcache.__path__[0], "lib", os.uname().machine, "hook.so")
    loads = f"import ctypes, sys; sys.argv[1:] and ctypes.CDLL({hook!r})"
    project.write({"step.py": loads + CALLS_NVRTC + "time.sleep(1)"})
    app = starting("sh", "-c", start.format(sys.executable))
    assert "was not heard" in project.run("run", "--audit", "--strict", *app, status=1).stderr


@pytest.mark.long
def test_a_process_in_the_middle_of_an_exec_is_not_taken_for_one_that_was_not_heard(project):
    shutil.copy("/bin/true", "ptxas")
    code = """if True:
        import os, subprocess
        from kcache.run import unheard
        unheard._SHORTEST_PAUSE_SECONDS = unheard._PAUSE_FACTOR = 0
        watcher = unheard.Watcher()
        watcher.start()
        heard = os.environ | {"KCACHE_RUN_FLAGS": "x"}
        subprocess.run(["sh", "-c", "for n in $(seq 3000); do ./ptxas; done"], env=heard)
        print(watcher.events)"""
    assert project.run("run", "--", sys.executable, "-c", code).stdout == "[]\n"
