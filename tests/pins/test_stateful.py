"""Whatever commands two users give, and wherever those stop, a pin goes on serving its program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import make_key, released

TESTS = Path(__file__).parent.parent


def play(seed, steps, env=None):
    for package in ("cupy", "obstore", "cryptography"):
        pytest.importorskip(package)
    make_key("ci")
    env = os.environ | (env or {})
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(TESTS)]))
    command = [sys.executable, TESTS / "pins/pin_player.py", seed, str(steps)]
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize("half", [0, 1])
def test_each_pin_serves_its_program_after_every_step(project, request, record_property, half):
    option = request.config.getoption
    result = play(f"{option('--seed')} {half}", option("--steps") // 2)
    assert not result["faults"], "\n\n".join(map(":\n".join, result["faults"].items()))
    assert result["counts"]["frozen runs"]
    record_property("steps with pins", result["counts"])


@pytest.mark.long
@pytest.mark.skipif(os.geteuid(), reason="needs root, to act as two users")
def test_it_finds_the_faults_of_release_0_3_0(project):
    faults = play("1", 300, released("0.3.0"))["faults"]
    print(*faults, sep="\n")
    kinds = ("an entry after warm", "a user", "no longer trusted", "its signature", "a push")
    assert sum(any(kind in fault for fault in faults) for kind in kinds) >= 3
