"""When `kcache run` stays as the parent, the program gets each signal once, as it would alone."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, children, finish, wait_until

COMMAND = Path(sys.executable).with_name("kcache")
SUPERVISED = ("run", "--report=r.json", "--")
CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Prints each signal's number and value, and ends at a second SIGRTMAX, which is delivered last.
LISTENER = """
import os, signal, sys
if sys.argv[1:]: os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (got := signal.sigwaitinfo(signal.valid_signals())).si_status != 99:
    print(int(got.si_signo), got.si_status, flush=True)
"""


def queue(pid, number, value):
    assert ctypes.CDLL(None).sigqueue(pid, number, ctypes.c_void_p(value)) == 0


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


@pytest.fixture(params=["", "-python"], ids=["started by the launcher", "started by Python"])
def start(project, request):
    return partial(project.start, *SUPERVISED, program=[f"{COMMAND}{request.param}"])


@pytest.mark.parametrize(
    ("send", "arguments"), [(os.kill, []), (os.killpg, []), (os.killpg, ["leaves the group"])]
)
def test_each_signal_arrives_once(start, send, arguments):
    process = start(sys.executable, "-c", LISTENER, *arguments, start_new_session=True)
    process.stdout.readline()
    wait_until(lambda: len(children(process.pid)) == 2)
    for number in CATCHABLE:
        send(process.pid, number)
        assert process.stdout.readline() == f"{number:d} 0\n"
        # A signal that is sent to the group reaches the program before the parent has seen it.
        wait_until(
            lambda: "ShdPnd:\t0000000000000000" in Path(f"/proc/{process.pid}/status").read_text()
        )
    queue(process.pid, signal.SIGRTMIN, 7)
    assert process.stdout.readline() == f"{signal.SIGRTMIN:d} 7\n"
    queue(process.pid, signal.SIGRTMAX, 99)
    assert finish(process).stdout == ""


@pytest.mark.long
def test_a_signal_to_the_group_arrives_once_although_the_parent_is_slow_to_start(project):
    slow = "import sys, time; 'kcache-python' in sys.orig_argv[1] and time.sleep(1.5)"
    project.write({"slow/sitecustomize.py": slow})
    env = {"PYTHONPATH": project.root / "slow"}
    program = (sys.executable, "-Ic", LISTENER)
    process = project.start(*SUPERVISED, *program, program=[COMMAND], env=env, process_group=0)
    process.stdout.readline()
    assert "Threads:\t1\n" in Path(f"/proc/{process.pid}/status").read_text()  # it still sleeps
    os.killpg(process.pid, signal.SIGUSR1)
    os.kill(process.pid, signal.SIGUSR2)
    queue(process.pid, signal.SIGRTMAX, 99)
    assert finish(process).stdout == f"{signal.SIGUSR1:d} 0\n{signal.SIGUSR2:d} 0\n"


def test_the_command_dies_with_its_parent(start):
    process = start("sh", "-c", "echo $$; exec sleep 100")
    pid = int(process.stdout.readline())
    process.kill()
    process.communicate(timeout=30)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}") or state(pid) == "Z")


def test_a_signal_to_all_the_children_does_not_hide_a_later_one(project):
    process = project.start(*SUPERVISED, sys.executable, "-c", LISTENER)
    process.stdout.readline()
    for pid in wait_until(lambda: len(found := children(process.pid)) == 2 and found):
        os.kill(pid, signal.SIGUSR1)
    time.sleep(2)
    os.kill(process.pid, signal.SIGUSR1)
    queue(process.pid, signal.SIGRTMAX, 99)
    assert finish(process).stdout == f"{signal.SIGUSR1:d} 0\n" * 2


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_parent_stops_and_goes_on_with_the_program(start, send):
    script = "echo $$; read line; exit 7"
    process = start("sh", "-c", script, process_group=0, stdin=subprocess.PIPE)
    both = (process.pid, int(process.stdout.readline()))
    for number, is_stopped in ((signal.SIGTSTP, True), (signal.SIGCONT, False)) * 2:
        send(process.pid, number)
        wait_until(lambda: [state(pid) == "T" for pid in both] == [is_stopped] * 2)  # noqa: B023
    finish(process, 7)


@pytest.fixture
def as_pid_1():
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not (COMMAND.exists() and shutil.which("unshare")) or subprocess.call([*unshare, "true"]):
        pytest.skip("needs the kcache command, and the right to make a PID namespace")
    return unshare


def test_as_pid_1_it_loses_no_signal_while_it_starts(project, as_pid_1):
    outer = project.start("run", "--", "sleep", "100", program=[*as_pid_1, COMMAND])
    (pid,) = wait_until(lambda: children(outer.pid))
    while b"kcache-python" not in Path(f"/proc/{pid}/cmdline").read_bytes():
        pass
    os.kill(pid, signal.SIGTERM)
    finish(outer, 128 + signal.SIGTERM)
    blocked = ("grep", "SigBlk", "/proc/self/status")
    shown = project.run("run", "--", *blocked, program=[*as_pid_1, COMMAND]).stdout
    assert shown == subprocess.check_output(blocked, text=True)


ADOPTS = "import ctypes, subprocess; assert not ctypes.CDLL(None).prctl(36, 1)\n"
COMPILES = f"nvrtc({'#define V 1' + KERNEL!r})\n"
WAITS = """
try:
    while True: print(os.wait()[0])
except ChildProcessError: pass
"""


@pytest.mark.parametrize("clients", ["cupy", "native"])
def test_a_subreaper_does_not_adopt_what_it_starts(project, clients):
    app = python(ADOPTS + COMPILES + WAITS)
    assert not project.run("run", "--record=r.jsonl", *app, env={"KCACHE_CLIENTS": clients}).stdout


@pytest.mark.long
def test_what_a_subreaper_has_adopted_ends_while_it_waits(project):
    _, *child = python(COMPILES + "print(flush=True); input()")
    starts = f"child = subprocess.Popen({child}, stdin=-1, stdout=-1); child.stdout.readline()\n"
    ends = "child.communicate(b'\\n'); import signal; signal.alarm(30)\n"
    app = python(ADOPTS + starts + COMPILES + ends + WAITS)
    assert project.run("run", "--record=r.jsonl", *app, env={"KCACHE_CLIENTS": "native"}).stdout


def test_no_variable_looks_like_a_network_proxy(project):
    names = {line.partition("=")[0] for line in project.run("run", "--", "env").stdout.splitlines()}
    assert not [name for name in names - os.environ.keys() if name.isupper() and "PROXY" in name]
