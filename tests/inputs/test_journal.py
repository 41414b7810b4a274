"""Every miss goes into the journal, is explained, and can be built."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cupy_programs import elementwise, python
from freshness_cases import IS_A, IS_B
from support import (
    KERNEL,
    REPOSITORY,
    counts,
    finish,
    named_commands,
    obey_permissions,
)

from kcache.inputs.recording import journal, jsonl
from kcache.model.reasons import Miss, Reason
from kcache.store.files import Store

SOURCE = '#include "v.h"' + KERNEL


def asking_for(*sources):
    return python("".join(f"raw_module({source!r}, '-Iinc')\n" for source in sources))


def crash(project, program, *flags, **keywords):
    result = project.run("run", "--frozen", *flags, *program, status=None, **keywords)
    assert result.returncode == 1
    return result.stderr.rpartition("FrozenMissError: ")[2]


def recorded_on_small_arrays(project):
    small = asking_for(elementwise(), elementwise(name="cupy_negative"))
    project.run("run", "--record=r.jsonl", "--cache-dir=elsewhere", *small)
    project.run("warm", "r.jsonl", "--arch=90")
    return asking_for(elementwise(small=0), elementwise(name="cupy_negative", small=0))


@pytest.mark.short
@pytest.mark.long
def test_the_frozen_error_has_the_cause_the_difference_and_a_remedy_that_works(project):
    large = recorded_on_small_arrays(project)
    for name in ("cupy_copy", "cupy_negative"):
        said = crash(project, large, env={"KCACHE_ARCH": "80"})
        assert f"{name}__float_float@main for sm_90" in said and "an array over 2 GiB" in said
        assert "CArray<float, 1, 1, 1> source" in said and "CArray<float, 1, 1, 0> source" in said
        assert max(map(len, said.splitlines()[1:-2])) < 120
        project.run(*named_commands(said)[0], env={"KCACHE_ARCH": "80", "KCACHE_DIR": "other"})
    project.run("run", "--frozen", "--strict", *large)


@pytest.mark.long
def test_inspect_groups_misses_by_cause_and_counts_them(project):
    large = recorded_on_small_arrays(project)
    for program in (large, large, asking_for(elementwise(rank=2)), asking_for(IS_A + KERNEL)):
        crash(project, program)
    misses = project.json("inspect", "--misses")["misses"]
    assert [(m["cause"], m["count"], m["reason"], m["arch"], m["state"]) for m in misses] == [
        ("an array over 2 GiB", 2, "new", "sm_90", "missing"),
        ("another rank", 1, "new", "sm_90", "missing"),
        (None, 1, "new", "sm_90", "missing"),
    ]
    assert {misses[0]["nearest"]} < project.keys() and "1, 1, 0>" in misses[0]["changes"][0]["diff"]
    shown = project.run("inspect", "--misses").stdout
    assert "an array over 2 GiB: 1 kernel" in shown and "3 misses, 3 not built yet" in shown

    by_name = project.json("inspect", "COPY")
    assert len(by_name["entries"]) == 1 and by_name["misses"] == misses[:2]
    assert project.json("inspect", "k")["misses"] == misses[2:]  # though k has no entry
    assert project.json("inspect", "--misses", "cupy_*")["misses"] == misses[:2]
    assert project.json("inspect", "--misses", "--arch=80")["misses"] == []
    assert counts(project.json("warm", "--misses")) == (3, 0, 0)
    assert {m["state"] for m in project.json("inspect", "--misses")["misses"]} == {"built"}


@pytest.mark.long
def test_an_audit_lists_every_miss_of_its_own_run_and_fails(project):
    large = recorded_on_small_arrays(project)
    project.run("run", *asking_for(IS_A + KERNEL))
    audit = project.run("run", "--audit", *large, status=1, env={"KCACHE_FROZEN": 1})
    assert "an array over 2 GiB: 2 kernels" in audit.stderr and "k@main" not in audit.stderr
    assert audit.stdout == "" and project.json("stats")["misses_by_reason"] == {"new": 5}
    assert "no kernel was missing" in project.run("run", "--audit", *large).stderr
    project.run(*named_commands(audit.stderr)[0], "--cache-dir=image")
    project.run("run", "--frozen", "--cache-dir=image", *large)
    project.run("run", "--audit", "--frozen", *large, status=2)
    failing = python(f"raw_module({IS_B + KERNEL!r}); sys.exit(7)")
    assert "k@main" in project.run("run", "--audit", *failing, status=7).stderr


@pytest.mark.long
def test_an_audit_and_a_strict_recording_notice_what_is_left_to_cupy(project):
    program = python("nvrtc('__global__ void timed() {}', '--time=-')")
    said = project.run("run", "--audit", *program, status=1).stderr
    assert "CuPy compiles it by itself (options): 1 kernel" in said and "timed@main" in said
    assert "kcache warm" not in said + project.run("inspect", "--misses").stdout
    assert "can't build" in project.run("warm", "--misses").stderr
    project.run("warm", "--misses", "--strict", status=1)
    project.run("run", "--record=r.jsonl", *program)
    project.run("run", "--record=r.jsonl", "--strict", *program, status=1)


def test_a_caught_miss_is_recorded_and_fails_a_strict_run(project):
    program = python(f"try: raw_module({IS_A + KERNEL!r})\nexcept Exception: pass")
    project.run("run", "--frozen", "--strict", "--record=r.jsonl", *program, status=1)
    assert counts(project.json("warm", "r.jsonl", "--arch=90")) == (1, 0, 0)
    project.run("run", "--frozen", "--strict", "--record=r.jsonl", *program)
    assert "verdict" not in Path("r.jsonl").read_text()


def test_a_frozen_miss_may_turn_out_to_be_a_compile_error(project):
    program = python("try: raw_module('wrong;')\nexcept compiler.CompileException: pass")
    warmed = project.run(*named_commands(crash(project, program))[0])
    assert "refuses kernel@main" in warmed.stderr and "(1): error" in warmed.stderr
    project.run("run", "--frozen", "--strict", *program)
    project.run("warm", "--misses", "--strict", status=1)


@pytest.mark.long
def test_a_read_only_store_says_where_the_miss_went(project, tmp_path):
    large = recorded_on_small_arrays(project)
    (tmp_path / "tmp").mkdir()
    limited = {"env": {"TMPDIR": tmp_path / "tmp"}, "preexec_fn": obey_permissions}
    subprocess.run(["chmod", "-R", "a-w", project.store], check=True)
    said = crash(project, large, **limited)
    assert f"can't be written, so the miss is kept in {tmp_path}/tmp/kcache-" in said
    assert len(project.json("inspect", "--misses", **limited)["misses"]) == 1
    subprocess.run(["chmod", "-R", "u+w", project.store], check=True)
    assert counts(project.json(*named_commands(said)[0])) == (1, 0, 0)


@pytest.mark.long
def test_a_copy_is_built_on_another_machine_and_folded_into_the_recording(project, tmp_path):
    project.write({"inc/v.h": IS_A})
    project.run("run", "--record=r.jsonl", "--cache-dir=elsewhere", *asking_for(IS_A + KERNEL))
    crash(project, asking_for(SOURCE))
    clone = shutil.copytree(project.root, tmp_path / "clone")
    copy = shutil.copy(project.store / "v1/misses.jsonl", clone / "copy")
    project.write({"inc/v.h": IS_B})  # the copied journal must use the clone's v.h, not this one
    assert project.json("inspect", "--misses", copy)["misses"][0]["state"] == "missing"
    assert counts(project.json("warm", copy, cwd="/")) == (1, 0, 0)

    shutil.rmtree("inc")
    # This fails without caching a compile error.
    assert "failed" in project.run("warm", "--misses", status=1).stdout
    os.chdir(clone)
    project.run("run", "--frozen", *asking_for(SOURCE))
    subprocess.run("cat copy >> r.jsonl", shell=True, check=True)
    both = asking_for(SOURCE, IS_A + KERNEL)
    for store in ("folded", "tidied"):
        assert counts(project.json("warm", "r.jsonl", "--arch=80,90", "--cache-dir", store))[0] == 4
        project.run("run", "--frozen", "--record=r.jsonl", "--cache-dir", store, *both)
        assert not {"time", "why", "home", "missed"} & {k for x in jsonl.read("r.jsonl") for k in x}


def test_a_stored_journal_is_still_read(project):
    """Users have such files, so never regenerate this fixture."""
    stored = REPOSITORY / "tests/fixtures/misses.jsonl"
    misses = project.json("inspect", "--misses", stored)["misses"]
    assert [(m["cause"], m["count"]) for m in misses] == [(None, 1), ("another type", 2)]
    assert counts(project.json("warm", stored)) == (2, 0, 0)


def test_nothing_missed_is_no_error(project):
    assert "No misses" in project.run("inspect", "--misses").stdout
    assert "Nothing to build" in project.run("warm", "--misses").stdout
    assert not project.store.exists()
    assert "nothing has been built" in project.run("inspect").stdout
    project.run("inspect", "--misses", "mistyped.jsonl", status=2)


@pytest.mark.long
def test_an_old_miss_that_no_longer_compiles_does_not_fail_the_remedy(project):
    project.write({"inc/v.h": IS_A})
    project.run("run", *asking_for(SOURCE))
    os.rename("inc/v.h", "inc/w.h")
    renamed = asking_for(SOURCE.replace("v.h", "w.h"))
    project.run(*named_commands(crash(project, renamed))[0])
    project.run("run", "--frozen", *renamed)


def line(number, padding=0):
    miss = journal.miss_fields(Miss(Reason.NEW, "new"), "sm_90", "")
    return miss | {"name": f"k{number}", "source": f"{number}" + " " * padding}


def test_the_journal_is_bounded_in_size_and_keeps_the_latest(project, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BYTES", 50_000)
    own = journal.Journal(Store(str(project.store)))
    for number in range(300):
        assert os.path.getsize(own.add(line(number, 1000))) <= 50_000
    names = [each["name"] for each in own.records()]
    assert len(names) > 25 and names == [f"k{n}" for n in range(300 - len(names), 300)]


def test_prune_drops_old_misses_and_merges_the_rest(project, monkeypatch):
    own, now = journal.Journal(Store(str(project.store))), time.time()
    for number, days in enumerate([40, 10, 0, 0]):
        with monkeypatch.context() as patched:
            patched.setattr(time, "time", lambda days=days: now - days * 86400)
            own.add(line(min(number, 2)))
    assert [m["name"] for m in project.json("inspect", "--misses")["misses"]] == ["k1", "k2"]
    assert project.json("prune", "--dry-run")["misses"] == project.json("prune")["misses"] == 1
    assert project.json("prune", "--older-than=5d")["misses"] == 1
    assert [(x["name"], x["count"]) for x in jsonl.read(own.path)] == [("k2", 2)]
    assert project.json("prune", "--all")["misses"] == 1 and not os.path.exists(own.path)


def test_no_miss_is_lost_among_writers_and_prunes(project):
    body = f"""
import json
from kcache.inputs.recording.journal import Journal
from kcache.store.files import Store
own = Journal(Store({str(project.store)!r}))
for n in range(200):
    own.add(json.loads({json.dumps(line(0))!r}) | {{"source": str(n % 5)}})
    n % 20 or own.prune(None, dry_run=False)
"""
    for process in [project.start("-c", body, program=[sys.executable]) for _ in range(4)]:
        finish(process)
    assert [m["count"] for m in project.json("inspect", "--misses")["misses"]] == [160] * 5


def test_damage_to_the_journal_costs_only_the_damaged_lines(project):
    own, rng = journal.Journal(Store(str(project.store))), random.Random(7)
    values = [None, 1, "x", [], {}, [1], {"changes": [1]}, line(0)["why"] | {"kind": "x"}]
    for number in range(300):
        own.add(line(number) | {rng.choice([*line(0), "home"]): rng.choice(values)})
    with open(own.path, "ab") as file:
        file.write(rng.randbytes(2000) + b'\n{"name": "torn')
    own.add(line(1000))
    assert "k1000" in project.run("inspect", "--misses").stdout
    assert b"torn" not in Path(own.path).read_bytes()
    project.run("prune")
    assert 30 < len([json.loads(row) for row in Path(own.path).read_bytes().splitlines()]) < 300
