"""The kinds of file that 0.2.0 added. They must open in every later release: never renew them."""

import shutil

import pytest
from support import REPOSITORY, counts

from kcache.clients import profiles
from kcache.model import entryfile

FOLDER = REPOSITORY / "tests/fixtures/0.2.0"


@pytest.fixture
def entries(project):
    shutil.copytree(FOLDER, project.root, dirs_exist_ok=True)
    project.run("import", "bundle.kcache")
    return [entryfile.decode(path.read_bytes()) for path in project.entry_files()]


def test_bundle(project, entries):
    listed = {(e["tool"], e["client"], e["emit"]) for e in project.json("list")["entries"]}
    assert listed == {
        ("nvcc", "cupy", "cubin"),
        *(("nvrtc", "program", emit) for emit in ("cubin+ptx", "ltoir")),
        *(("nvjitlink", "program", emit) for emit in ("cubin", "ptx")),
    }
    assert project.json("verify")["checked"] == len(entries) == 6


def test_its_recording_hits_its_entries(project, entries):
    """That of nvcc on trust, and the others if their compilers are the ones here."""
    here = {profiles.find(tool).compiler.identity for tool in ("nvrtc", "nvjitlink")}
    are_ours = {entry.compiler for entry in entries if entry.tool != "nvcc"} == here
    result = project.json("warm", "app.kcache.jsonl", "--arch=90", env={"NVCC": "/nowhere"})
    assert [k["status"] for k in result["kernels"] if k["name"] == "fill@app"] == ["cached"]
    assert counts(result) == (0, 6, 0) or not are_ours
