"""A recording knows what it was made from, and all commands agree on when that has changed."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from cupy_programs import PRELUDE, python
from freshness_cases import IS_A, IS_B
from support import KERNEL, counts, named_commands, pip_install

from kcache.inputs.recording import jsonl

STEADY = 'extern "C" __global__ void steady() {}'
PROGRAM = python("import imaging.filters", "")


def install(tmp_path, version, source):
    """Install a package whose distribution name differs from its module's name."""
    module = f"{PRELUDE}\nraw_module({STEADY!r})\nraw_module({source!r})"
    files = {"imaging/__init__.py": "", "imaging/filters.py": module}
    return pip_install(tmp_path / "site", "gpu-imaging", version, files)


def states(project, *arguments, **keywords):
    found = project.json("inspect", *arguments, **keywords)
    return [each["state"] for each in found.get("kernels") or found["entries"]]


@pytest.mark.long
def test_an_upgrade_is_noticed_before_production_and_mended_as_the_messages_say(project, tmp_path):
    env = install(tmp_path, "1.0", IS_A + KERNEL)
    project.run("run", "--record=r.jsonl", "--cache-dir=ci", *PROGRAM, env=env)
    assert project.run("warm", "r.jsonl", "--arch=90", "--strict", env=env).stderr == ""
    assert "gpu-imaging: 2 fresh" in project.run("inspect", "r.jsonl", env=env).stdout

    install(tmp_path, "2.0", IS_B + KERNEL)
    warning = project.run("warm", "r.jsonl", "--arch=90", env=env).stderr
    assert "2 kernels recorded with gpu-imaging 1.0, but this is gpu-imaging 2.0" in warning
    project.run("warm", "r.jsonl", "--arch=90", "--strict", "--pin=p", env=env, status=1)
    assert project.json("warm", "r.jsonl", "--arch=90", "--check", env=env, status=1)["stale"] == 2
    assert states(project, "r.jsonl", env=env) == ["stale", "stale"]
    assert (
        states(project, "k") == ["stale"] and len(project.json("list", "--stale")["entries"]) == 2
    )
    assert project.json("prune", "--stale")["removed"] == 0 and not project.json("stats")["pins"]

    said = project.run("run", "--frozen", *PROGRAM, env=env, status=None).stderr
    assert "an upgraded package: gpu-imaging 2.0, which was 1.0" in said
    assert states(project, "steady") == ["fresh"]  # since the new release has asked for it
    project.run(*named_commands(warning)[0][:-2], "--cache-dir=ci", *PROGRAM, env=env)
    assert counts(project.json("warm", "r.jsonl", "--arch=90", "--strict", env=env)) == (1, 2, 0)
    project.run("warm", "r.jsonl", "--arch=90", "--check", env=env)
    project.run("run", "--frozen", "--strict", *PROGRAM, env=env)

    assert "not installed here" in project.run("warm", "r.jsonl", "--arch=90", "--check").stderr
    project.run("warm", "r.jsonl", "--arch=90", "--strict", status=1)


@pytest.mark.long
def test_a_first_miss_after_an_upgrade_does_not_stand_for_a_new_recording(project, tmp_path):
    env = install(tmp_path, "1.0", IS_A + KERNEL)
    project.run("run", "--record=r.jsonl", *PROGRAM, env=env)
    install(tmp_path, "2.0", IS_B + KERNEL)
    project.run("run", "--frozen", *PROGRAM, env=env, status=None)
    assert counts(project.json("warm", "--misses", "--strict", env=env)) == (1, 0, 0)
    assert len(project.json("list", "--stale")["entries"]) == 1
    with open("r.jsonl", "a") as file:
        file.write((project.store / "v1/misses.jsonl").read_text())
    for _ in ("as it was appended", "tidied"):
        project.run("warm", "r.jsonl", "--arch=90", "--check", env=env, status=1)
        jsonl.compact(os.path.abspath("r.jsonl"))


@pytest.mark.long
def test_a_kernel_that_an_upgrade_brings_is_put_down_to_it(project, tmp_path):
    project.run("run", *PROGRAM, env=install(tmp_path, "1.0", STEADY))
    project.run("run", *PROGRAM, env=install(tmp_path, "1.1", STEADY))  # a hit, by the new one
    project.run("run", *PROGRAM, env=install(tmp_path, "1.1", IS_A + KERNEL))
    (miss,) = project.json("inspect", "--misses", "k@")["misses"]
    assert miss["cause"] == "an upgraded package: gpu-imaging 1.1, which was 1.0"


def test_another_cupy_fails_a_check(project):
    project.run("run", "--record=r.jsonl", *python(f"raw_module({STEADY!r})"))
    project.run("warm", "r.jsonl", "--arch=90", "--check")
    header, _, kernel = Path("r.jsonl").read_text().splitlines()
    project.write({"r.jsonl": "\n".join([header, json.dumps({"cupy": "1.0"}), kernel])})
    for flag in ("--check", "--strict"):
        assert "CuPy 1.0" in project.run("warm", "r.jsonl", "--arch=90", flag, status=1).stderr


@pytest.mark.parametrize("spelled", ["os.path.abspath('src/k.cu')", "'src/k.cu'"])
@pytest.mark.long
def test_an_edit_to_the_file_in_a_line_directive(project, tmp_path, spelled):
    body = f"""raw_module('#line 1 "%s"\\n#define W 1\\n' % {spelled} + open("src/k.cu").read())"""
    project.write({"src/k.cu": (IS_A + KERNEL).replace("void k", "void other_name")})
    project.run("run", "--record=r.jsonl", *python(body))
    project.run("run", "--frozen", *python(body))
    assert states(project, "src/k.cu") == ["fresh"]
    moved = shutil.copytree(project.root, tmp_path / "moved")
    project.run("warm", moved / "r.jsonl", "--arch=90", "--strict", "--cache-dir=other")

    project.write({"src/k.cu": Path("src/k.cu").read_text().replace("= V", "= V + 1")})
    assert "k.cu changed" in project.run("warm", "r.jsonl", "--arch=90", "--check", status=1).stderr
    (entry,) = project.json("inspect", "src/k.cu")["entries"]
    assert entry["state"] == "stale" and "V + 1" in entry["changes"][0]["diff"]
    assert len(project.json("list", "--stale")["entries"]) == 1
    project.run("run", "--frozen", *python(body), status=None)
    assert project.json("inspect", "src/k.cu")["misses"][-1]["state"] == "missing"


def test_an_edit_beside_an_inline_kernel_leaves_its_entry_fresh(project):
    body = f"""raw_module('#line 7 "%s"\\n' % __file__ + '''{STEADY}''')"""
    project.write({"app.py": PRELUDE + body})
    project.run("run", "--", sys.executable, "app.py")
    project.write({"app.py": f"{PRELUDE}{body}\nprint()"})
    assert states(project, "app.py") == ["fresh"]


def test_a_notebook_records_through_install(project):
    body = f"""
import kcache
kcache.install(record="r.jsonl")
os.chdir("/")
raw_module({STEADY!r})
raw_module({IS_A + KERNEL!r})
"""
    project.run(*python(body)[2:], program=[sys.executable])
    names = [json.loads(line).get("name") for line in Path("r.jsonl").read_text().splitlines()]
    assert names == [None, None, "k@main", "steady@main"]
    assert states(project, "r.jsonl", "--arch=80,90") == ["missing", "fresh"] * 2
