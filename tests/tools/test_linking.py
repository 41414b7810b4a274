"""Relocatable code, as far as it can be shown with no GPU."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from cupy_programs import python
from freshness_cases import IS_A
from support import A, B, counts, profile_of, read_entry, value_in

from kcache.clients.cupy import toolkit
from kcache.model.request import Compiler
from kcache.tools import binaries

CHILD_LAUNCH = """#include "v.h"
extern "C" __global__ void child(int* out) { *out = V; }
extern "C" __global__ void k(int* out) { child<<<1, 1>>>(out); }
"""
LINKER = profile_of("nvjitlink")
# Run in the program, to mimic a machine where the linker or the runtime's library is elsewhere.
HIDING = """
import glob
real_glob = glob.glob
glob.glob = lambda pattern, **k: [] if "nvJitLink" in pattern else real_glob(pattern, **k)
real_exists = os.path.exists
os.path.exists = lambda path: "nvJitLink" not in str(path) and real_exists(path)
"""

pytestmark = pytest.mark.skipif(
    bool(LINKER.compiler.missing or not LINKER.folders), reason="needs nvJitLink and libcudadevrt.a"
)


def program(head=""):
    return python(f"{head}raw_module({CHILD_LAUNCH!r}, '-Iinc', '-dc')")


def links(store):
    entries = (read_entry(path) for path in Path(store).glob("v2/entries/*/*/*"))
    return [entry for entry in entries if entry.tool == "nvjitlink"]


@pytest.mark.short
@pytest.mark.long
def test_a_recording_replays_for_another_target_and_follows_an_edit(project):
    project.write({"inc/v.h": IS_A})
    project.run("run", "--record=r.jsonl", *program())
    (link,) = links(project.store)
    assert {"child", "k"} <= set(binaries.kernels(link.binary)) and value_in(link.binary) == A
    assert [header.name for header in link.inputs.includes.headers] == ["libcudadevrt.a"]
    shown = project.json("inspect", link.key)["entries"][0]["kernels"]
    assert {kernel["name"] for kernel in shown} == {"child", "k"}
    assert "binaries" not in Path("r.jsonl").read_text()

    project.write({"inc/v.h": f"#define V {B}"})
    checked = project.json("warm", "r.jsonl", "--arch=90", "--check", status=1)["kernels"]
    assert {kernel["tool"]: kernel["reason"] for kernel in checked} == {
        "nvrtc": "header inc/v.h changed",
        "nvjitlink": "a part of it is not built",
    }
    assert "[nvjitlink]: a part" in project.run("inspect", "r.jsonl", "--arch=90").stdout
    store = {"KCACHE_DIR": project.root / "image"}
    assert project.json("warm", "r.jsonl", "--arch=80,90", "--check", env=store, status=1)
    assert counts(project.json("warm", "r.jsonl", "--arch=80,90", env=store)) == (4, 0, 0)
    assert {(e.arch, value_in(e.binary)) for e in links("image")} == {("sm_80", B), ("sm_90", B)}
    assert counts(project.json("warm", "r.jsonl", "--arch=90", "--check", env=store)) == (0, 2, 0)
    project.run("run", "--frozen", "--strict", *program(), env=store)
    assert not project.json("stats", env=store)["bypassed"]
    assert project.json("verify", "--rebuild", env=store)["rebuilt"] == 4
    assert counts(project.json("warm", "--from-store", "--arch=86", env=store)) == (2, 0, 0)


def test_the_runtimes_library_is_an_input(project):
    def run():
        finder = "import kcache.clients.cupy.toolkit as t; t.device_runtime_folders = lambda *_:"
        project.run("run", *program(f"{finder} ({str(project.root / 'lib')!r},)\n"))
        return len(links(project.store))

    project.write({"inc/v.h": IS_A, "lib/x": ""})
    library = shutil.copy(f"{LINKER.folders[0]}/libcudadevrt.a", "lib")
    project.run("run", *program())
    assert run() == 1
    with open(library, "ab") as file:
        file.write(b"%-48s%-10d`\n" % (b"empty/", 0))  # one more member
    assert run() == 2


def test_with_no_linker_the_compile_is_cached_and_a_stored_link_is_trusted(project):
    project.write({"inc/v.h": IS_A})
    project.run("run", "--record=r.jsonl", *program(HIDING), status=None)
    assert len(project.keys()) == 1 and project.json("stats")["bypassed"] == {"device linking": 1}
    without = [sys.executable, "-c", f"import os{HIDING}from kcache.__main__ import main; main()"]
    said = project.run("warm", "r.jsonl", "--arch=90", program=without).stderr
    assert "the driver will have to do 1 link" in said
    reasons = [k["reason"] for k in project.json("warm", "r.jsonl", "--arch=90")["kernels"]]
    assert sorted(reasons, key=str) == [None, "new"]
    project.run("run", "--frozen", "--strict", *program(HIDING))
    assert project.json("stats")["bypassed"] == {"device linking": 1}


def test_a_manifests_kernel_is_linked_too_if_it_can_be(project):
    unresolved = "extern __device__ int f(); __global__ void k(int* x) { *x = f(); }"
    project.write({"inc/v.h": IS_A, "k.cu": CHILD_LAUNCH, "half.cu": unresolved})
    project.write({"kcache.toml": '[[kernel]]\nsource = "*.cu"\ninclude = "inc"\noptions = "-dc"'})
    assert counts(project.json("warm", "--arch=90", "--pin=p")) == (2, 0, 0)
    assert project.json("stats")["pins"] == {"p": 3}
    project.run("run", "--frozen", "--strict", *program())


def test_a_link_that_missed_is_built_from_the_journal_alone(project):
    project.write({"inc/v.h": IS_A})
    project.run("run", *program())
    journal = project.store / "v1/misses.jsonl"
    header, *_, link = journal.read_text().splitlines()
    assert json.loads(link)["tool"] == "nvjitlink"
    project.write({"copy.jsonl": f"{header}\n{link}\n"})
    assert counts(project.json("warm", "copy.jsonl", "--cache-dir=new")) == (2, 0, 0)


def test_links_are_built_ahead_of_a_program(project):
    project.write({"inc/v.h": IS_A})
    project.run("run", "--record=r.jsonl", *program())
    wait = "import glob, time\nwhile len(glob.glob('s/v2/entries/*/*/*')) < 2: time.sleep(0.05)"
    command = ("run", "--warm=r.jsonl", "--cache-dir=s", "--", sys.executable, "-c", wait)
    project.run(*command, env={"KCACHE_ARCH": 90})
    project.run("run", "--frozen", "--strict", "--cache-dir=s", *program())


def test_with_no_nvrtc_the_wheels_runtime_comes_before_the_systems():
    if "-packages/" not in LINKER.folders[0]:
        pytest.skip("needs CUDA's runtime from a wheel")
    absent = Compiler.absent("nvrtc", "install it")
    assert toolkit.device_runtime_folders("14.2.0", absent) == LINKER.folders
