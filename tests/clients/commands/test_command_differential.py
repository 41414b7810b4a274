"""A random command gives the same status, output, depfile and code with and without kcache."""

import json
import sys
from pathlib import Path

import pytest
from command_runs import nvcc
from support import node

PLAYER = Path(__file__).with_name("command_player.py")
AT_ONCE = 120


def pytest_generate_tests(metafunc):
    total = metafunc.config.getoption("commands")
    parts = [(start, min(AT_ONCE, total - start)) for start in range(0, total, AT_ONCE)]
    metafunc.parametrize(("start", "count"), parts)


@pytest.mark.nvcc
def test_no_command_differs(project, request, record_property, start, count):
    seed = f"{request.config.getoption('seed')}/{start}"
    player = (sys.executable, PLAYER, nvcc(), seed, count)
    process = project.start("run", "--report=report.json", "--", *player, env=node("../home"))
    printed, said = process.communicate(timeout=1800)
    assert process.returncode == 0, said
    tally, report = json.loads(printed), json.loads(Path("report.json").read_text())
    counts = {kind: report[kind] for kind in ("hits", "misses", "bypassed")}
    assert sum(counts.values()) == count
    assert counts["hits"] > count // 5 and counts["bypassed"] < count // 2
    record_property("compiler commands", tally | counts)
