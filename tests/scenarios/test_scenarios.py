"""Whole scenarios of NVRTC and nvJitLink calls, bare and under kcache, compared in all they show.

For a long run: pytest tests/scenarios -n auto --scenarios 5000 --seed 7
For another release, give the paths of its NVRTC and its nvJitLink in TEST_LIBRARIES.
"""

import difflib
import itertools
import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import generator
import pytest
from support import profile_of

PLAYER = Path(__file__).parent / "player.py"
INSTALLED = [profile_of(tool).compiler.path for tool in ("nvrtc", "nvjitlink")]
LIBRARIES = os.environ.get("TEST_LIBRARIES", "").split() or INSTALLED
MORE_BARE_RUNS = 12
SCENARIOS_IN_A_PART = 100  # a long run is cut up, so that it can use every core

pytestmark = pytest.mark.skipif(not all(LIBRARIES), reason="needs NVRTC and nvJitLink")


def pytest_generate_tests(metafunc):
    total = metafunc.config.getoption("scenarios")
    starts = range(0, total, SCENARIOS_IN_A_PART)
    parts = [range(start, min(total, start + SCENARIOS_IN_A_PART)) for start in starts]
    metafunc.parametrize("numbers", parts, ids=str)


def difference(expected, found):
    lines = [(text or "a crash").splitlines() for text in (expected, found)]
    return "\n".join(difflib.unified_diff(*lines, "bare", "kcache", lineterm="", n=0))


def is_among(found, transcripts):
    """Return whether each line of `found` matches the same line of one of the transcripts."""
    rows = itertools.zip_longest(*((text or "").splitlines() for text in (found, *transcripts)))
    return all(row[0] in row[1:] for row in rows)


def test_a_miss_a_hit_and_a_move_show_what_the_bare_libraries_do(project, request, numbers):
    labels = (f"{request.config.getoption('seed')}/{number}" for number in numbers)
    scenarios = {label: generator.scenario(random.Random(label)) for label in labels}
    here, moved = project.root / "here", project.root / "moved/there"
    env = {"PYTHONPATH": f"{here}/site-packages:{moved}/site-packages"}
    # The driver must fail to load: the bare libraries would start it, and then crash in forks.
    project.write({"no-driver/libcuda.so.1": ""})
    env["LD_LIBRARY_PATH"] = str(project.root / "no-driver")

    def play(chosen, root, is_bare=False):
        project.write({"scenarios.json": json.dumps(list(chosen.values()))})
        command = [sys.executable, "-S", PLAYER, *LIBRARIES, root]
        how = {"program": command} if is_bare else {}
        arguments = () if is_bare else ("run", "--", *command)
        with open("scenarios.json") as stdin:
            return json.loads(project.run(*arguments, stdin=stdin, env=env, **how).stdout)

    def counts():
        stats = project.json("stats")
        bypassed = sum(stats["bypassed"].values())
        return Counter(hits=stats["hits"], misses=stats["misses"], bypassed=bypassed)

    def differences(chosen, root, bare):
        for (label, steps), expected, found in zip(
            chosen.items(), bare, play(chosen, root), strict=True
        ):
            if expected is None or found == expected:
                continue
            # Some of NVRTC's output is ordered by addresses, and so differs between bare runs too.
            others = [play({label: steps}, root, is_bare=True)[0] for _ in range(MORE_BARE_RUNS)]
            if not is_among(found, [expected, *others]):
                yield f"scenario {label}: {json.dumps(steps)}\n{difference(expected, found)}"

    bare = play(scenarios, here, is_bare=True)
    assert bare.count(None) <= 1 + len(bare) // 10, "too many crash even without kcache"
    found = [*differences(scenarios, here, bare)]
    first_run = counts()
    found += differences(scenarios, here, bare)
    tally = counts() - first_run
    some = dict(list(scenarios.items())[::4])
    found += differences(some, moved, play(some, moved, is_bare=True))
    assert not found, f"{len(found)} differences:\n" + "\n\n".join(found)

    assert tally["hits"] > tally.total() / 2, tally
    tally = {f"{name} in the second run": number for name, number in tally.items()}
    tally |= {"scenarios": len(bare) - bare.count(None), "crashed when bare": bare.count(None)}
    request.node.user_properties.append(("scenarios", tally))
