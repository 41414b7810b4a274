"""`auto_prune` keeps `max_size` as entries are written, and `prune` says when it can't."""

import os
import shutil
import subprocess
import sys
from itertools import count

import pytest
from cupy_programs import python
from support import KERNEL, KILLED_AT_CALL, wait_until

import kcache


def build(project, *values, env=None):
    project.write({"k.cu": KERNEL})
    for value in values:
        project.run("build", "k.cu", "--arch=90", f"-DV={value}", env=env)


def stored(project):
    return sorted(entry["defines"] for entry in project.json("list")["entries"])


def bounded(project, entries):
    size = max(path.stat().st_size for path in project.entry_files())
    return {"KCACHE_AUTO_PRUNE": "1", "KCACHE_MAX_SIZE": f"{int(size * (entries + 0.5))}B"}


def test_the_least_recently_used_go_but_never_what_is_pinned_or_just_built(project):
    project.with_matrix(1)
    project.run("warm", "--pin=live")
    build(project, 11, 12, 13, 11, env={"KCACHE_MAX_SIZE": "1B"})  # it is off by default
    env = bounded(project, 3)
    build(project, 14, env=env)
    assert stored(project) == ["V=0", "V=11", "V=14"]
    project.with_matrix(6)
    project.run("warm", env=env)
    assert stored(project) == [f"V={value}" for value in range(6)]
    project.run("verify")


def test_a_running_program_keeps_the_bound(project):
    build(project, 1, 2, 3)
    old, env = project.keys(), bounded(project, 1)
    app = python(f"nvrtc({'#define V 4' + KERNEL!r}); input()")
    program = project.start("run", *app, env=env, stdin=subprocess.PIPE)
    wait_until(lambda: len(project.keys()) == 1 and not project.keys() & old)
    assert program.communicate("\n") == ("", "")


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.long), 7])
def test_an_import_evicts_too_and_survives_a_kill_at_any_point(project, stride):
    build(project, 9)
    project.run("export", "new.kcache")
    project.run("prune", "--all")
    build(project, 1, 2)
    env = bounded(project, 1)
    shutil.copytree(project.store, "before")
    for call in count(1 + stride // 2, stride):
        shutil.rmtree(project.store)
        shutil.copytree("before", project.store)
        killer = [sys.executable, "-c", KILLED_AT_CALL, str(call)]
        if not project.run("import", "new.kcache", program=killer, env=env, status=None).returncode:
            break
        assert {entry["key"] for entry in project.json("list")["entries"]} == project.keys()
        project.run("verify")
    assert call > 10 and stored(project) == ["V=9"]


def test_prune_warns_even_when_quiet(project):
    assert project.run("prune", "-q", env={"KCACHE_DIR": ""}).stderr == ""
    assert "no folder" in project.run("prune", "-q", "--cache-dir=not-mounted").stderr
    project.with_header()
    project.run("warm", "--pin=live")
    assert project.run("prune", "-q").stderr == ""
    assert "pins keep" in project.run("prune", "-q", "--max-size=1K").stderr


def test_disk_bytes_are_those_of_du(project):
    build(project, 1, 2)
    for command in ("prune", "stats"):
        said = project.json(command)["disk_bytes"]
        assert said == int(subprocess.check_output(["du", "-sB1", project.store]).split()[0])


def test_a_warm_for_an_image_leaves_nothing_outside_the_store(project, tmp_path):
    sources = {f"k{n}.cu": f"#include <cupy/carray.cuh>\n#define V {n}{KERNEL}" for n in range(3)}
    project.write(
        sources | {"kcache.toml": "".join(f'[[kernel]]\nsource = "{n}"\n' for n in sources)}
    )
    (tmp_path / "tmp").mkdir()
    project.run(
        "warm", "--arch=90", env={"KCACHE_HEADER_CACHE_SIZE": 0, "TMPDIR": tmp_path / "tmp"}
    )
    assert not [p for name in ("cache", "tmp") for p in (tmp_path / name).rglob("*") if p.is_file()]


def test_commands_that_share_a_service_do_not_spare_each_others_work_for_ever(project):
    build(project, 1)
    env = {"KCACHE_AUTO_PRUNE": 1, "KCACHE_MAX_SIZE": "1B", "KCACHE_RUN_LAUNCHER": os.getppid()}
    with kcache.Cache() as keeps_the_service:
        keeps_the_service.build("int a;\n", arch="90")
        project.run("list")  # which indexes that entry as older than what follows
        for value in (3, 4, 5):
            project.run("run", *python(f"nvrtc({f'#define V {value}' + KERNEL!r})"), env=env)
            assert len(project.keys()) == 1
