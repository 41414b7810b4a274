"""What 0.3.0 added to entries and recordings, which every later release must open.

The bundle holds literal calls, observed variables and link steps. It and the recording come from
two runs of 0.2.0's app.py, one of them with `wrong`. Never regenerate them.
"""

import shutil

import pytest
from support import REPOSITORY
from test_format_0_2_0 import APP, needs_its_compilers

FIXTURES = REPOSITORY / "tests/fixtures"


@pytest.fixture
def imported(project):
    shutil.copytree(FIXTURES / "0.2.0/deployed/project", project.root, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "0.3.0", project.root, dirs_exist_ok=True)
    project.run("import", "bundle.kcache")


def test_bundle_and_recording_open_whole(project, imported):
    report = project.json("verify")
    assert (report["checked"], report["problems"]) == (15, [])
    assert len(project.json("inspect", "app.kcache.jsonl")["kernels"]) == 12


@needs_its_compilers
@pytest.mark.parametrize("arguments", [[], ["wrong"]])
def test_a_frozen_deployment_keeps_hitting(project, imported, arguments):
    bare = project.run(*arguments, program=APP).stdout
    frozen = project.run("run", "--frozen", "--strict", "--", *APP, *arguments)
    assert (frozen.stdout, frozen.stderr) == (bare, "")
    project.run("warm", "app.kcache.jsonl", "--arch=90", "--check", "--strict")
