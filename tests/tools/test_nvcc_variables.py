"""nvcc's variables: each is followed, or sends the call to the real nvcc."""

import shlex
import subprocess

import pytest
from cupy_programs import same_as_stock
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, profile_of, value_in

import kcache

pytestmark = pytest.mark.nvcc

SHOW = f"""
cubin = nvcc({IS_A + KERNEL!r})
print(b".nv_debug_line_sass" in cubin, b".debug_line" in cubin)"""


@pytest.mark.parametrize(
    ("env", "counts"),
    [
        ({"OCG_FLAGS": "-g"}, (1, {})),
        ({"PTXAS_FLAGS": "--options-file $ROOT/options"}, (0, {"variable": 2})),
        ({"NVVM_FLAGS": "-generate-line-info"}, (0, {"variable": 2})),
        ({"LIBRARY_PATH": "/usr/lib", "TOP": "/nowhere", "TERM": "xterm"}, (1, {})),
    ],
)
@pytest.mark.long
def test_a_program_gets_what_nvcc_makes_with_it(project, env, counts):
    project.write({"options": "-g"})
    env = {name: value.replace("$ROOT", str(project.root)) for name, value in env.items()}
    same_as_stock(project, SHOW, env)
    stats = project.json("stats")
    assert (stats["clients"]["cupy"]["hits"], stats["uncacheable"]) == counts


@pytest.mark.parametrize(
    ("name", "value"),
    [("NVCC_PREPEND_FLAGS", "-Ipatched"), ("CPATH", "patched:"), ("INCLUDES", "-Ipatched")],
)
@pytest.mark.long
def test_a_relative_folder_starts_in_the_callers_folder(project, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    source = f"#if __has_include(<h.h>)\n#include <h.h>\n#else\n{IS_B}\n#endif{KERNEL}"
    project.write({"k.cu": source, "one/patched/h.h": IS_A, "two/.keep": ""})
    nvcc = shlex.split(profile_of("nvcc").compiler.path)[-1]
    for folder, expected in (("two", B), ("one", A), ("two", B)):
        monkeypatch.chdir(project.root / folder)
        bare = subprocess.run([nvcc, "-ptx", "../k.cu", "-o", "-"], capture_output=True).stdout
        built = project.build(project.root / "k.cu", backend="nvcc", cupy_defaults=False)
        assert value_in(built.binary) == value_in(bare) == expected
    assert built.status == "cached"


def test_build_refuses_a_variable_that_it_can_not_follow(project, monkeypatch):
    monkeypatch.setenv("DEPENDENCIES_OUTPUT", str(project.root / "k.d"))
    with pytest.raises(kcache.UsageError, match="reads DEPENDENCIES_OUTPUT"):
        project.build(IS_A + KERNEL, backend="nvcc")
