"""The store's record of when entries were used survives kills, wrong clocks and missing locks."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cupy_programs import python
from freshness_cases import IS_A
from support import KERNEL, counts, finish

YEAR = 365 * 86400


def skewed(project, seconds):
    code = f"import time; real = time.time; time.time = lambda: real() + {seconds}"
    project.write({f"skew{seconds}/sitecustomize.py": code})
    return {"PYTHONPATH": project.root / f"skew{seconds}"}


def test_a_hit_is_recorded_even_if_its_process_is_killed_at_once(project):
    body = f"nvrtc({IS_A + KERNEL!r})\n"
    project.run("run", *python(body))
    project.sql("UPDATE entries SET last_used = 1")
    project.run("run", *python(body + "os.kill(os.getpid(), 9)"), status=-9)
    assert project.json("prune", "--older-than=1d")["removed"] == 0
    assert project.json("stats")["hits"] == project.json("list")["entries"][0]["hits"] == 1
    assert not list(project.store.glob("v2/uses/*"))


def test_damaged_records_of_use_spoil_nothing_else(project):
    project.with_header()
    key, rng = project.build().key, random.Random(8)
    values = ["1", "-1", "1e999", "NaN", "null", '"\\ud800"', "[]", '{"hits": "x"}', '{"a": 1e300}']
    rows = [f"[{', '.join(rng.choices(values, k=rng.randint(3, 5)))}]" for _ in range(500)]
    rows += ["\0\xff", f'[{time.time()}, {{"hits": 1}}, "{key}", ["", [], [], "", ""]]', "[1, {"]
    (project.store / f"v2/uses/{'0' * 32}-1").write_text("\n".join(rows))
    assert project.json("stats")["hits"] == project.json("list")["entries"][0]["hits"] == 1


@pytest.mark.parametrize("seconds", [YEAR, -YEAR])
def test_a_use_under_a_wrong_clock_ages_as_any_other(project, seconds):
    project.with_header()
    project.run("warm", env=skewed(project, seconds))
    assert project.json("prune", "--older-than=1h")["removed"] == 0
    assert project.json("prune", "--older-than=1h", env=skewed(project, 7200))["removed"] == 1


def test_a_prune_under_a_clock_in_the_past_makes_nothing_old(project):
    project.with_header()
    project.run("warm")
    project.run("prune", env=skewed(project, -YEAR))
    assert project.json("prune", "--older-than=1h")["removed"] == 0


@pytest.mark.long
def test_runs_record_at_once_where_flock_keeps_nobody_out(project):
    project.write({"site/sitecustomize.py": "import fcntl; fcntl.flock = lambda *_: None"})
    body = "for n in range(15): nvrtc(f'__device__ int v{sys.argv[1]} = {n};' + ' ' * 20_000)"
    run = ("run", "--record=r.jsonl", *python(body))
    for process in [project.start(*run, n, env={"PYTHONPATH": "site"}) for n in range(4)]:
        finish(process)
    assert counts(project.json("warm", "r.jsonl", "--arch=90")) == (0, 60, 0)
    assert not list(Path().glob(".*"))


def test_a_killed_holder_does_not_keep_a_recording_locked(project):
    script = "import os; from kcache.util.lockfile import exclusive\n"
    script += "with exclusive('.r.jsonl.lock'): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script])
    assert Path(".r.jsonl.lock").exists()
    run = project.start("run", "--record=r.jsonl", "--", "false")
    assert run.wait(25) == 1 and not Path(".r.jsonl.lock").exists()
    finish(run, 1)
