"""`warm --from-store` needs no recording."""

import shutil

import pytest
from cupy_programs import python
from freshness_cases import IS_A, IS_B
from support import KERNEL, counts

SOURCE = '#include "v.h"' + KERNEL
BODY = f"""
arch = os.environ.get("ARCH", "90")
compiler.compile_using_nvrtc({SOURCE!r}, ("-Iinc",), arch=arch)
template = "template <int> __global__ void templated() {{}}"
compiler.compile_using_nvrtc(template, ("-lineinfo",), arch=arch, name_expressions=["templated<1>"])
try:
    compiler.compile_using_nvrtc("wrong;", arch=arch)
except compiler.CompileException:
    pass
"""


@pytest.mark.long
def test_a_program_runs_frozen_on_another_gpu_with_another_compiler(project, other_nvrtc):
    project.write({"inc/v.h": IS_A})
    project.run("run", *python(BODY))
    assert counts(project.json("warm", "--from-store")) == (0, 3, 0)
    assert counts(project.json("warm", "--from-store", "--arch=80")) == (3, 0, 0)
    project.run("run", "--frozen", *python(BODY), env={"ARCH": 80})
    project.write({"inc/v.h": IS_B})
    project.run("warm", "--from-store", "--check", status=1)
    assert counts(project.json("warm", "--from-store", env=other_nvrtc)) == (6, 0, 0)
    project.run("run", "--frozen", *python(BODY), env=other_nvrtc)


def test_it_goes_by_pattern_and_use_and_says_what_it_leaves_out(project):
    project.write({"inc/v.h": IS_A, "hopper.cu": IS_A + KERNEL})
    project.run("run", *python(BODY))
    project.run("build", "hopper.cu", "--arch=90a")
    project.sql("UPDATE entries SET last_used = last_used - 40 * 86400 WHERE name LIKE 'k@%'")

    def built(*flags, status=0):
        kernels = project.json("warm", "--from-store", *flags, status=status)["kernels"]
        return sorted((kernel["name"][:3], kernel["arch"]) for kernel in kernels)

    assert built("--used-within=30d", "--arch=90") == [
        ("hop", "sm_90a"),
        ("ker", "sm_90"),
        ("tem", "sm_90"),
    ]
    assert built("templ*", "--arch=80,compute_86") == [("tem", "compute_86"), ("tem", "sm_80")]
    shutil.rmtree("inc")
    said = project.run("warm", "--from-store", "--arch=75").stderr
    assert "inc can't be seen" in said and "sm_90a can't be built for sm_75" in said
    project.run("warm", "--from-store", "--arch=75", "--strict", status=1)
    project.run("warm", "--from-store", "no-such-name", status=1)
    project.run("warm", "--used-within=1d", status=2)
