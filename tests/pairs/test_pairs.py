"""After any one change, a program gives under kcache what it gives alone in a new home."""

import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pair_generator
import pytest
from support import node, released

PLAYER = [sys.executable, Path(__file__).with_name("pair_player.py"), "results.json"]
PAIRS_AT_ONCE = 150
LONGEST_SECONDS = 1800


def pytest_generate_tests(metafunc):
    if "batch" not in metafunc.fixturenames:
        return
    batches = []
    for framework, (stages, *_) in pair_generator.FRAMEWORKS.items():
        total = metafunc.config.getoption("pairs") or len(stages)
        for start in range(0, total, PAIRS_AT_ONCE):
            batch = (framework, start, min(PAIRS_AT_ONCE, total - start))
            marks = pytest.mark.frameworks(framework)
            batches.append(pytest.param(batch, id=f"{framework}-{start}", marks=marks))
    metafunc.parametrize("batch", batches)


def play(project, pairs, programs, home, kcache=None):
    """Run the programs in a new home, and return their results. `kcache` has its variables."""
    env = node(home) | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    for program in programs:
        project.write(program.files)
        env |= program.variables
        for name in program.files:
            os.utime(name, (0, 0))  # some releases of ptxas put this time into the cubin
    command = [*PLAYER, *(pair.name for pair in pairs)]
    if kcache is not None:
        env |= {"KCACHE_DIR": project.store, **kcache}
        command = [sys.executable, "-m", "kcache", "run", "--report=report.json", "--", *command]
    process = project.start(*command[1:], program=command[:1], env=env)
    said = process.communicate(timeout=LONGEST_SECONDS)[1]
    assert process.returncode == 0 and "kcache: warning" not in said, said
    return json.loads(Path("results.json").read_text())


def differences(project, pairs, kcache):
    """Run the second programs, after the first have filled the store. Return the wrong ones."""
    seconds = [pair.second for pair in pairs]
    right, ours = play(project, pairs, seconds, "stock"), play(project, pairs, seconds, "b", kcache)
    return right, {x.name: (x.change, ours[x.name]) for x in pairs if ours[x.name] != right[x.name]}


def test_no_change_is_missed_and_unchanged_programs_hit(project, request, record_property, batch):
    framework, start, count = batch
    rng = random.Random(f"{request.config.getoption('seed')} {start}")
    pairs = list(pair_generator.pairs(framework, rng, count))
    firsts = [pair.first for pair in pairs]
    cold = play(project, pairs, firsts, "cold", {})
    assert play(project, pairs, firsts, "warm", {}) == cold
    missed = json.loads(Path("report.json").read_text())["missed"]
    compiled = {each["name"].removeprefix("jit_"): each["reason"] for each in missed}
    right, wrong = differences(project, pairs, {})
    assert wrong == {}
    assert {x.change: compiled[x.name] for x in pairs if x.must_hit and x.name in compiled} == {}
    assert compiled.keys() <= cold.keys()
    # Two stages may not go together, but a generator of broken programs would test nothing.
    failed = {x.change: right[x.name] for x in pairs if right[x.name].startswith("error")}
    assert len(failed) <= count // 8, failed
    tally = Counter(
        pairs=count,
        changed_results=sum(cold[name] != right[name] for name in cold),
        errors=len(failed),
        unchanged_hit=count - len(compiled),
    )
    assert tally["changed_results"] > count // 2
    record_property(f"{framework} pairs", dict(tally))


@pytest.mark.parametrize(
    ("framework", "count", "faults"),
    [
        pytest.param("triton", 60, {"constant"}, marks=pytest.mark.frameworks("triton")),
        pytest.param(
            "torch", 20, {"backward", "attention backend"}, marks=pytest.mark.frameworks("torch")
        ),
    ],
)
@pytest.mark.long
def test_the_generator_finds_the_faults_of_release_0_3_0(project, framework, count, faults):
    kcache, pairs = (
        released("0.3.0"),
        list(pair_generator.pairs(framework, random.Random(1), count)),
    )
    play(project, pairs, [pair.first for pair in pairs], "cold", kcache)
    found = {
        change.partition(",")[0] for change, _ in differences(project, pairs, kcache)[1].values()
    }
    print(sorted(found))
    assert faults <= found
