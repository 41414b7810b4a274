"""The formats that 0.3.0 added or extended, which every later release must open.

The bundle holds literal calls, observed variables and link steps. It and the recording come from
two runs of 0.2.0's app.py, one of them with `wrong`. `released/` has the signed release v1, of one
entry and two artifacts, as a store and as bundles. `frameworks/` has what Triton 3.9, PyTorch 2.13
and JAX 0.10 made of its app.py. Never regenerate any of these.
"""

import shutil

import pytest
from support import REPOSITORY, records_in
from test_artifacts import H100, get, names, request
from test_format_0_2_0 import APP, needs_its_compilers

from kcache.inputs.recording import schema

FIXTURES = REPOSITORY / "tests/fixtures"


@pytest.fixture
def imported(project):
    shutil.copytree(FIXTURES / "0.2.0/deployed/project", project.root, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "0.3.0", project.root, dirs_exist_ok=True)
    project.run("import", "bundle.kcache")


def test_a_bundle_opens_whole(project, imported):
    report = project.json("verify")
    assert (report["checked"], report["problems"]) == (15, [])


@needs_its_compilers
def test_a_recording_opens_whole(project, imported):
    assert len(project.json("inspect", "app.kcache.jsonl")["kernels"]) == 12


def test_a_recording_keeps_its_programs_order_and_a_slow_kernels_time():
    records = schema.in_program_order(records_in(FIXTURES / "0.3.0/ordered.kcache.jsonl"))
    kernels = [(each["name"], each.get("seconds")) for each in records if "source" in each]
    assert kernels == [("z@app", None), ("slow@app", 32), ("a@app", None)]


@needs_its_compilers
@pytest.mark.parametrize("arguments", [[], ["wrong"]])
def test_a_frozen_deployment_keeps_hitting(project, imported, arguments):
    bare = project.run(*arguments, program=APP).stdout
    frozen = project.run("run", "--frozen", "--strict", "--", *APP, *arguments)
    assert (frozen.stdout, frozen.stderr) == (bare, "")
    project.run("warm", "app.kcache.jsonl", "--arch=90", "--check", "--strict")


@pytest.fixture
def released(project):
    shutil.copytree(FIXTURES / "0.3.0/released", project.root, dirs_exist_ok=True)


def assert_artifacts_are_served(**settings):
    assert get(request("k"), **settings) == {"k.cubin": b"k" * 999}
    assert get(request("t", "tuning", needs=H100), **settings) == {"k.cubin": b"t" * 999}


@pytest.mark.parametrize(
    ("bundle", "trusted"), [("signed.kcache", "ci.pub"), ("unpinned.kcache", "")]
)
def test_a_bundle_with_artifacts_opens_whole(project, released, bundle, trusted):
    project.run("import", bundle, env={"KCACHE_TRUSTED_KEYS": trusted})
    assert names(project) == ["k", "k", "t"]
    assert project.json("verify")["problems"] == []
    assert_artifacts_are_served()
    project.run("warm", "artifacts.kcache.jsonl", "--arch=90", "--check", "--strict")


def test_a_signed_store_serves_as_a_layer(project, released):
    assert names(project, "--cache-dir=layer", "--pin=v1") == ["k", "k", "t"]
    assert_artifacts_are_served(layers=["layer"], trusted_keys=["ci.pub"])


@needs_its_compilers
def test_a_signed_entry_keeps_hitting(project, released):
    env = {"KCACHE_LAYERS": "layer", "KCACHE_TRUSTED_KEYS": "ci.pub"}
    project.run("warm", "--arch=90", "--check", "--strict", env=env)


def test_the_artifacts_of_real_frameworks_open_whole(project):
    shutil.copytree(FIXTURES / "0.3.0/frameworks", project.root, dirs_exist_ok=True)
    project.run("import", "bundle.kcache", "--pin=v1")
    listed = ["fill", "jit_plain", "jit_with_data", "product", "product"]
    assert names(project, "--pin=v1") == listed
    assert project.json("verify")["problems"] == []
    assert project.json("warm", "app.kcache.jsonl", "--pin=v2")["cached"] == 5
    (kernel,) = project.json("inspect", "fill")["entries"]
    assert kernel["compiler"] == "triton 3.9.0" and "fill.cubin" in kernel["files"]
    # XLA has replaced the array of `with_data` by a count, so nothing here holds data.
    assert project.json("export", "again.kcache", "--pin=v1")["exported"] == 5
