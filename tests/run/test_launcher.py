"""The launcher starts a plain `kcache run` with no Python, and to the same effect as Python."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

COMMAND = Path(sys.executable).with_name("kcache")


def outcome(program, flags, command, env):
    """Return what a command has got, with no process id or time, and whether Python ran first."""
    Path("r.json").unlink(missing_ok=True)
    process = subprocess.Popen(
        [program, "run", *flags, "--", *command],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    printed, said = process.communicate(timeout=60)
    variables = dict(line.partition("=")[::2] for line in printed.split("\0"))
    assert len(variables) == len(printed.split("\0"))
    if "KCACHE_RUN_STARTED" in variables:
        assert abs(int(variables.pop("KCACHE_RUN_STARTED")) / 1000 - time.time()) < 60
        assert variables.pop("KCACHE_RUN_COMMANDS", str(process.pid)) == str(process.pid)
    if log := variables.get("KCACHE_RUN_FLAGS"):
        assert re.fullmatch(rf"/proc/{process.pid}/fd/\d+ kcache-[0-9a-f]{{48}}", log)
        variables["KCACHE_RUN_FLAGS"] = ""
    has_started_python = False
    if "KCACHE_RUN_SPAWN" in variables:  # Python also lists the folders that the proxy would find
        start, _, folders = variables["KCACHE_RUN_SPAWN"].partition("proxy\n\n")
        has_started_python = "site-packages" in folders
        added = [x for x in folders.split("\n") if x in env.get("PYTHONPATH", "").split(":") and x]
        variables["KCACHE_RUN_SPAWN"] = (start, added)
    report = Path("r.json").exists() and Path("r.json").read_text()
    return (process.returncode, variables, said, report), has_started_python


@pytest.mark.long
def test_the_launcher_and_python_give_a_command_the_same_environment(project):
    here, rng = str(project.root), random.Random(34)
    project.write({"layer/v2/entries/x": "", "set/kcache/config.toml": "clients = 'cupy'"})
    project.write(
        {"set/.config/kcache/config.toml": "wrong = 1", "bin/script": "env -0", "bin/env": ""}
    )
    os.chmod("bin/script", 0o755)
    os.mkdir("open"), os.chmod("open", 0o777)
    if not os.geteuid():
        os.chown("open", 1234, 1234)
    plain = {
        "HOME": [here, f"{here}/none"],
        "PATH": ["/usr/bin:/bin", ":/nowhere:/dev/null:/usr/bin:/bin"],
        "XDG_CACHE_HOME": [None, "", f"{here}/c"],
        "XDG_CONFIG_HOME": [None, "", here],
        "KCACHE_DIR": [None, "", f"{here}/store", f"{here}/layer"],
        "KCACHE_LAYERS": [None, f"{here}/layer", f"{here}/layer:{here}/layer"],
        "KCACHE_TRUSTED_KEYS": [None, "/a.pub:/b.pub"],
        "PYTHONPATH": [None, "", f"{here}/a:{here}/b"],
        "LD_PRELOAD": [None, "", "libm.so.6"],
        "LANG": [None, "C.UTF-8"],
        "flags": [
            [],
            ["--strict"],
            ["--frozen"],
            ["--report=r.json", "--strict"],
            ["--report", "r.json"],
        ],
        "command": [["env", "-0"], ["/usr/bin/env", "-0"]],
    }
    odd = {
        "HOME": [None, "", f"{here}/", f"{here}/set", f"{here}/a b"],
        "PATH": [None, f"{here}/bin:/usr/bin"],
        "XDG_CACHE_HOME": ["relative", f" {here}"],
        "XDG_CONFIG_HOME": [f"{here}/set", "set"],
        "KCACHE_DIR": ["store", "~/s", f"{here}/./s", f"{here}/open", "/" + "x" * 100_000],
        "KCACHE_LAYERS": ["layer", here, f"{here}/layer:", f"{here}/gone"],
        "KCACHE_TRUSTED_KEYS": [":", "a.pub"],
        "KCACHE_MAX_SIZE": ["lots"],
        "KCACHE_CLIENTS": ["cupy"],
        "KCACHE_FROZEN": ["1", "0", "", "maybe"],
        "flags": [
            *(["--frozen", "--strict"], ["--froz"], ["--allow=x"], ["--report"], ["--report="]),
            *(
                ["--report", "--frozen"],
                ["--report=none/r"],
                ["--report=open"],
                ["--report=/dev/stderr"],
            ),
        ],
        "PYTHONPATH": [".", f"{here}::{here}", f"{here}/set"],
        "LD_PRELOAD": ["/x/kcache/lib/y/hook.so"],
        "command": [["missing"], [""], ["bin/script"], ["bin/env"]],
    }
    for change in [{}] * 20 + [{name: value} for name in odd for value in odd[name]]:
        env = {name: rng.choice(values) for name, values in plain.items()} | change
        flags, command = env.pop("flags"), env.pop("command")
        env = {name: value for name, value in env.items() if value is not None}
        got, has_started_python = outcome(COMMAND, flags, command, env)
        assert got == outcome(f"{COMMAND}-python", flags, command, env)[0], (flags, env)
        assert change or ("KCACHE_RUN_SPAWN" in got[1] and not has_started_python)


@pytest.mark.parametrize("flag", ["--strict", "--report=r.json"])
def test_a_command_inherits_only_what_the_launcher_has_inherited(project, flag):
    shows = "ls /proc/self/fd; grep '^Sig[BI]' /proc/self/status"

    def prepare():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    for how in ({}, {"preexec_fn": prepare}, {"preexec_fn": lambda: os.close(0)}):
        bare = subprocess.check_output(["bash", "-c", shows], text=True, **how)
        assert (
            project.run("run", flag, "--", "bash", "-c", shows, program=[COMMAND], **how).stdout
            == bare
        )


@pytest.mark.parametrize("content", ["frozen = true", "wrong = 1"])
def test_a_config_file_that_the_command_writes_is_not_its_parents(project, content):
    script = f"mkdir kcache; echo {content} > kcache/config.toml; sleep 0.5"
    flags, env = ("--strict", "--report=r.json"), {"XDG_CONFIG_HOME": project.root}
    assert not project.run(
        "run", *flags, "--", "sh", "-c", script, program=[COMMAND], env=env
    ).stderr


@pytest.mark.parametrize(("action", "script"), [("DFL", "exit 7"), ("IGN", "sleep 2; exit 7")])
def test_the_commands_end_is_noticed_whatever_pythons_start_does_to_sigchld(
    project, action, script
):
    code = f"import signal; signal.signal(signal.SIGCHLD, signal.SIG_{action})"
    project.write({"site/sitecustomize.py": code})
    how = {"program": [COMMAND], "env": {"PYTHONPATH": project.root / "site"}}
    project.run("run", "--report=r.json", "--", "sh", "-c", script, status=7, **how)
