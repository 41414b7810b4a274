"""The formats that came after 0.3.0, which every later release must open.

`frameworks/` has what Triton 3.9, PyTorch 2.16 and JAX 0.10 made of its app.py: a recording of
version 4, and bundles of version 3 with entries of format 2. `two-builds/` is a store with two
signed releases, each with its own build of a kernel that uses `__DATE__`.
`commands/` has two commands of gcc. `folders/` has a recording of two folders, and their signed
release as an image, which skopeo has copied out of a registry. Never regenerate them.
"""

import shutil
import subprocess
from contextlib import closing

import pytest
import servers
from support import REPOSITORY


@pytest.fixture(autouse=True)
def imported(project):
    shutil.copytree(
        REPOSITORY / "tests/fixtures/0.4.0/frameworks", project.root, dirs_exist_ok=True
    )
    project.run("import", "bundle.kcache", "--pin=v1")


def test_a_bundle_opens_whole_and_keeps_its_data_private(project):
    verified = project.json("verify")
    assert (verified["checked"], verified["problems"]) == (5, [])
    assert "tt.func public @fill" in project.run("inspect", "fill", "--source").stdout
    assert (
        "1 entry, so nothing was written: jit_with_data"
        in project.run("export", "x", status=1).stderr
    )


def test_a_recording_finds_its_artifacts_and_notices_an_edit(project):
    warm = ("warm", "app.kcache.jsonl")
    found = {x["name"] for x in project.json(*warm)["kernels"] if x["status"] == "cached"}
    assert found >= {"jit_plain", "jit_with_data", "product"}
    project.write({"app.py": "# edited"})
    said = project.run(*warm).stderr
    assert "has 4 artifacts recorded before" in said and "has 1 kernel recorded before" in said


def test_a_bundle_of_version_3_opens_whole(project):
    project.run("import", "without-release.kcache", "--cache-dir=other")
    assert project.json("verify", "--cache-dir=other")["checked"] == 5


def test_a_store_with_two_builds_of_an_entry_keeps_both_releases(project):
    shutil.copytree(REPOSITORY / "tests/fixtures/0.4.0/two-builds", "old")
    old = "--cache-dir=old"
    assert project.json("prune", "--max-size=0", old)["remaining"] == 1
    assert project.json("verify", old)["checked"] == 2
    assert project.json("inspect", "dated", old)["entries"][0]["hits"] == 1
    signers = {project.json("list", f"--pin={x}", old)["release"]["signer"] for x in ("v1", "v2")}
    assert len(signers - {None}) == 2


def test_a_commands_entry_and_record_open_whole(project):
    shutil.copytree(REPOSITORY / "tests/fixtures/0.4.0/commands", "old")
    env = {"KCACHE_DIR": "other"}
    project.run("import", "old/bundle.kcache", "--pin=v1", env=env)
    assert project.json("verify", env=env)["checked"] == 2
    found = project.json("inspect", "made.c@gcc", env=env)["entries"]
    assert {each["emit"] for each in found} == {"object", "library"}
    if shutil.which("gcc"):  # one is built or found from its text, and the other found by its key
        warmed = project.json("warm", "old/app.kcache.jsonl", "--pin=v2", env=env)
        assert warmed["built"] + warmed["cached"] == 2


def test_an_image_with_folders_is_pulled_and_restored(project, tmp_path):
    pytest.importorskip("oras")
    servers.need(shutil.which("skopeo"), "skopeo")
    shutil.copytree(REPOSITORY / "tests/fixtures/0.4.0/folders", "old")
    with closing(servers.Registry(tmp_path / "registry")) as registry:
        flags = ["--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
        target = f"docker://{registry.host}/old:folders"
        subprocess.run(["skopeo", *flags, "dir:old/image", target], check=True)
        env = {"KCACHE_REMOTE": f"oci://{registry.host}/old", "KCACHE_TRUSTED_KEYS": "old/ci.pub"}
        assert project.json("pull", "folders", env=env)["pulled"] == 2
    assert project.json("warm", "old/app.kcache.jsonl", "--check")["cached"] == 2
    script = 'cat cache/sub/plain; test "$(cat $WARP_CACHE_PATH/where)" = $WARP_CACHE_PATH'
    assert project.run("run", "--pin=folders", "--", "sh", "-c", script).stdout == "kept\n"
