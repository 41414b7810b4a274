"""The kinds of file that 0.2.0 added. Later releases must open them: never regenerate them."""

import shutil
import sys

import pytest
from support import REPOSITORY, counts, profile_of, read_entry

FOLDER = REPOSITORY / "tests/fixtures/0.2.0"
COMPILERS = [profile_of(tool).compiler for tool in ("nvrtc", "nvjitlink")]
APP = [sys.executable, "app.py", *(compiler.path for compiler in COMPILERS)]

needs_its_compilers = pytest.mark.skipif(
    [compiler.name for compiler in COMPILERS] != ["NVRTC 12.9.86", "nvJitLink 12.9.86"],
    reason="the fixture's entries are those of NVRTC and nvJitLink 12.9.86",
)


@pytest.fixture
def entries(project):
    shutil.copytree(FOLDER, project.root, dirs_exist_ok=True)
    project.run("import", "bundle.kcache")
    return [read_entry(path) for path in project.entry_files()]


@pytest.fixture
def deployed(project):
    """A store that 0.2.0 filled for app.py, with its index, pin and journal."""
    shutil.copytree(FOLDER / "deployed/project", project.root, dirs_exist_ok=True)
    shutil.copytree(FOLDER / "deployed/store", project.store)
    shutil.copy(FOLDER / "deployed/misses.jsonl", project.root)


def test_bundle(project, entries):
    listed = {(e["tool"], e["client"], e["emit"]) for e in project.json("list")["entries"]}
    assert listed == {
        ("nvcc", "cupy", "cubin"),
        *(("nvrtc", "program", emit) for emit in ("cubin+ptx", "ltoir")),
        *(("nvjitlink", "program", emit) for emit in ("cubin", "ptx")),
    }
    assert project.json("verify")["checked"] == len(entries) == 6


def test_its_nvcc_entry_hits_on_trust(project, entries):
    result = project.json("warm", "app.kcache.jsonl", "--arch=90", env={"NVCC": "/nowhere"})
    assert [k["status"] for k in result["kernels"] if k["name"] == "fill@app"] == ["cached"]


@needs_its_compilers
def test_its_recording_hits_its_entries(project, entries):
    result = project.json("warm", "app.kcache.jsonl", "--arch=90", env={"NVCC": "/nowhere"})
    assert counts(result) == (0, 6, 0)


def test_store_and_journal(project, deployed):
    stats = project.json("stats")
    assert (stats["entries"], stats["pins"], stats["hits"]) == (15, {"v1": 12}, 13)
    assert not project.json("verify")["problems"]
    assert len(project.json("inspect", "--misses", "misses.jsonl")["misses"]) == 15


@needs_its_compilers
def test_a_frozen_deployment_keeps_hitting(project, deployed):
    bare = project.run(program=APP).stdout
    frozen = project.run("run", "--frozen", "--strict", "--", *APP)
    assert (frozen.stdout, frozen.stderr) == (bare, "")
    project.run("warm", "app.kcache.jsonl", "--arch=90", "--check", "--strict")


@needs_its_compilers
def test_the_entries_that_it_got_wrong_are_not_used(project, deployed):
    bare = project.run("wrong", program=APP).stdout
    for _ in range(2):
        assert project.run("run", "--", *APP, "wrong", env={"KCACHE_LOOK_AHEAD": 0}).stdout == bare
    assert len(project.keys()) == 15 + 3
    assert not project.json("verify", "--rebuild")["problems"]


@needs_its_compilers
def test_its_entries_are_not_used_with_a_variable_that_it_did_not_record(project, deployed):
    for env in ({"NV_NVVM_VERSION": "nvvm-latest"}, {"EDG_BASE": "/absent"}):
        bare = project.run(program=APP, env=env).stdout
        assert project.run("run", "--", *APP, env=env).stdout == bare
