"""An audit counts the compiles that kcache can only see."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, profile_of, unwrapped


@pytest.fixture
def nvcc(project):
    project.write({"k.cu": f"#define V 1{KERNEL}"})
    return profile_of("nvcc").compiler.path


def audited(project, script, *flags, status=0):
    app = python(f"os.system({script!r})")
    result = project.run("run", "--audit", "--report=r.json", *flags, *app, status=status)
    missed = json.loads(Path("r.json").read_text())["missed"]
    return result.stderr, [(each["client"], each["name"]) for each in missed]


@pytest.mark.long
@pytest.mark.nvcc
def test_nvcc_that_is_not_served_is_counted_once_and_fails_only_a_strict_audit(
    project, nvcc, monkeypatch
):
    monkeypatch.setenv("KCACHE_CLIENTS", "cupy,native")
    script = f"{nvcc} --version >/dev/null; {nvcc} -cubin -o out.cu k.cu"
    said, missed = audited(project, script)
    assert missed == [("nvcc", "k.cu")] and "no kernel was missing" not in said
    assert project.json("stats")["bypassed"] == {"command": 1}
    assert "--allow nvcc" in audited(project, script, "--strict", status=1)[0]
    audited(project, script, "--strict", "--allow=k.cu")
    assert audited(project, f"{nvcc} --version", "--strict")[1] == []


@pytest.mark.nvcc
@pytest.mark.long
def test_kcaches_own_nvcc_is_not_counted(project, nvcc):
    project.run("run", "--report=r.json", *python("nvcc(open('k.cu').read())"))
    assert json.loads(Path("r.json").read_text())["clients"].keys() == {"cupy"}


def test_the_closing_line_names_a_library_that_compiles_unseen(project):
    import _ctypes

    shutil.copy(_ctypes.__file__, "warp.so")  # any shared library will do, under that name
    said = project.run(
        "run", "--audit", "--strict", *python("import ctypes; ctypes.CDLL('./warp.so')")
    )
    assert "watched: CuPy, NVRTC" in said.stderr and "not covered: Warp" in unwrapped(said.stderr)


@pytest.mark.gpu
def test_the_drivers_ptx_compiler_is_counted(project):
    project.write({"k.cu": f"#define V 1{KERNEL}"})
    load = "import cupy, sys; cupy.zeros(0); cupy.RawModule(path=sys.argv[1]).get_function('k')"
    for target, file, status in (("native", "k.cubin", 0), ("compute_80", "k.ptx", 1)):
        project.run("build", "k.cu", f"--arch={target}", "-o", file)
        audit = ("run", "--audit", "--strict", "--", sys.executable, "-c", load, file)
        assert ("driver compiled" in project.run(*audit, status=status).stderr) == bool(status)
