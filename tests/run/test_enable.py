"""`kcache enable` has an environment's Pythons use kcache with no wrapper."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from cupy_programs import PRELUDE
from support import KERNEL, A, B, pip_install, value_in
from test_every_process import CALLS_NVRTC

import kcache


@pytest.fixture
def python(project):
    """A new environment's Python. It has a copy of kcache, and this one's other packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = Path("env").resolve().glob("lib/python3.*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "kcache" not in package.name:
            (site / package.name).symlink_to(package)
    root = Path(kcache.__file__).parent
    files = (x for x in root.rglob("*") if x.is_file() and x.suffix != ".pyc")
    pip_install(
        site, "kcache", "1.0", {f"kcache/{x.relative_to(root)}": x.read_bytes() for x in files}
    )
    return str(Path("env/bin/python").absolute())


def call(project, python, *arguments, env=None, **how):
    return project.run(*arguments, program=[python], env={"PYTHONPATH": ""} | (env or {}), **how)


def is_enabled(project, python):
    said = call(project, python, "-m", "kcache", "doctor", status=None).stdout
    return "yes, by" in said.partition("ok    enabled")[2]


@pytest.mark.short
def test_a_plain_python_uses_kcache_until_it_is_disabled(project, python):
    source = '#include "v.h"' + KERNEL
    app = ("-c", PRELUDE + f"print(nvrtc({source!r}, '-I{project.root}').hex())")
    assert not is_enabled(project, python)
    for _ in range(2):
        call(project, python, "-m", "kcache", "enable")
    assert is_enabled(project, python)
    for value in (A, B, A):
        project.with_header(value)
        assert value_in(bytes.fromhex(call(project, python, *app).stdout)) == value
    for _ in range(2):
        assert not call(project, python, "-c", CALLS_NVRTC).stderr
    call(project, python, "-c", CALLS_NVRTC, env={"KCACHE_CLIENTS": "cupy"})
    call(project, python, "-m", "kcache", "run", "--audit", "--strict", "--", python, *app)
    clients = project.json("stats")["clients"]
    counted = {name: (each["hits"], each["misses"]) for name, each in clients.items()}
    assert counted == {"cupy": (2, 2), "ctypes": (1, 1)}

    untouched = (
        "import os, sys; print(sys.path, [*os.environ], {'kcache', 'ctypes'} & {*sys.modules})"
    )
    enabled = call(project, python, "-c", untouched).stdout
    for _ in range(2):
        call(project, python, "-m", "kcache", "disable")
    assert call(project, python, "-c", untouched).stdout == enabled
    call(project, python, *app)
    assert project.json("stats")["clients"] == clients


@pytest.mark.long
@pytest.mark.parametrize("how", ["pip", "by hand"])
def test_uninstalling_undoes_it(project, python, how):
    call(project, python, "-m", "kcache", "enable")
    if how == "pip":
        call(project, python, "-m", "pip", "uninstall", "--yes", "kcache")
        assert not list(Path("env").glob("lib/*/site-packages/kcache*"))
    else:
        shutil.rmtree(next(Path("env").glob("lib/*/site-packages/kcache")))
    assert not call(project, python, "-c", PRELUDE + CALLS_NVRTC).stderr
    assert not project.store.exists()
