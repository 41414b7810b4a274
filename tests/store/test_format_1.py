"""Files that release 0.1.0 wrote. They must open in every later one: never regenerate them."""

import hashlib
import runpy
import shutil
from functools import partial

import pytest
from support import REPOSITORY, counts, nvrtc_identity, read_entry, value_in

FOLDER = REPOSITORY / "tests/fixtures/format-1"
KEYS = frozenset(path.name for path in FOLDER.glob("store/v1/entries/*/*/*"))
BUILT_BY = read_entry(next(FOLDER.glob("store/v1/entries/*/*/*"))).compiler

needs_their_compiler = pytest.mark.skipif(
    nvrtc_identity() != BUILT_BY, reason=f"only {BUILT_BY} can hit these"
)


def test_store(project):
    shutil.copytree(FOLDER / "store", project.store)
    entries = project.json("list")["entries"]
    assert {entry["key"] for entry in entries} == KEYS and len(entries) == 2
    assert {entry["hits"] for entry in entries} == {1}
    assert project.json("verify")["checked"] == 2
    assert project.json("prune", "--max-size=0")["removed"] == 0  # they are pinned
    assert "saxpy(float a" in project.run("inspect", "saxpy", "--source").stdout


def test_bundle(project):
    project.run("import", FOLDER / "bundle.kcache")
    assert project.keys() == KEYS


def test_recording_and_the_request_that_it_makes(project):
    project.run("warm", FOLDER / "app.kcache.jsonl", "--arch=80,90")
    requests = {path.name for path in FOLDER.glob("store/v1/entries/*/*")}
    assert {path.parent.name for path in project.entry_files()} == requests


@needs_their_compiler
def test_its_recording_builds_entries_with_the_same_inputs(project):
    def inputs(paths):
        return {(x.request_digest, x.compiler, x.includes_digest) for x in map(read_entry, paths)}

    project.run("warm", FOLDER / "app.kcache.jsonl", "--arch=80,90")
    assert inputs(project.entry_files()) == inputs(FOLDER.glob("store/v1/entries/*/*/*"))


@needs_their_compiler
@pytest.mark.parametrize("way", ["store", "bundle", "remote"])
def test_its_entries_still_hit(project, monkeypatch, way):
    if way == "store":
        shutil.copytree(FOLDER / "store", project.store)
    elif way == "bundle":
        project.run("import", FOLDER / "bundle.kcache")
    else:
        pytest.importorskip("obstore")
        for folder in FOLDER.glob("store/v1/entries/*/*"):
            shutil.copytree(folder, f"remote/v1/{folder.name}")
        monkeypatch.setenv("KCACHE_REMOTE", f"file://{project.root}/remote")
    assert counts(project.json("warm", FOLDER / "app.kcache.jsonl", "--arch=80,90")) == (0, 2, 0)


def with_freshness_fixture(project):
    """Copy a store and its project, and return the project's lists of kernels."""
    fixture = FOLDER.with_name("format-1-freshness")
    shutil.copytree(fixture / "store", project.store)
    shutil.copytree(fixture / "project", project.root, symlinks=True, dirs_exist_ok=True)
    return runpy.run_path("kernels.py")


@needs_their_compiler
def test_only_the_entries_that_it_may_have_got_wrong_miss(project):
    listed, old = with_freshness_fixture(project), project.keys()
    assert project.json("verify", "--rebuild")["rebuilt"] == len(listed["RIGHT"])
    for arguments, value in listed["RIGHT"] + listed["DOUBTFUL"]:
        outcome = project.build(arch="compute_90", cupy_defaults=False, **arguments)
        is_right = (arguments, value) in listed["RIGHT"]
        assert (value_in(outcome.binary), outcome.key in old) == (value, is_right), arguments
        assert project.build(arch="compute_90", cupy_defaults=False, **arguments).status == "cached"
    renamed = shutil.copy("named.cu", "other.cu")
    outcome = project.build(renamed, "compute_90", options=["-dc"], cupy_defaults=False)
    assert b"_other_cu_" in outcome.binary and "an earlier kcache" in outcome.reason


@needs_their_compiler
def test_an_entry_that_another_nvrtc_built_under_this_ones_name_misses(project):
    arguments, _ = with_freshness_fixture(project)["RIGHT"][0]
    for path in project.entry_files():
        body = path.read_bytes()[41:].replace(b", V1", b", V2")  # the version that the PTX states
        path.write_bytes(b"kcache 1\n" + hashlib.sha256(body).digest() + body)
    build = partial(project.build, arch="compute_90", cupy_defaults=False, **arguments)
    assert [build().status for _ in range(2)] == ["built", "cached"]
