"""Helpers that run compiler commands with and without kcache."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from support import A, profile_of

needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")

FUNCTION = '#include "v.h"\nint f(void) { return V; }\n'
PROJECT = {"f.c": FUNCTION, "inc/v.h": f"#define V {A}\n"}
COMPILE = "gcc -c f.c -Iinc"


def nvcc():
    """Return the path of the nvcc that the tests use."""
    return shlex.split(profile_of("nvcc").compiler.path)[-1]


def bare(project, script, **how):
    return project.run(script, program=["sh", "-c"], **how)


def run(project, script, *flags, **how):
    """Run a script under kcache. Return its process, with `report`, `counts` and `reasons`."""
    path = project.store.with_name("report.json")
    result = project.run("run", f"--report={path}", *flags, "--", "sh", "-c", script, **how)
    result.report = json.loads(path.read_text())
    result.counts = tuple(result.report[kind] for kind in ("hits", "misses", "bypassed"))
    result.reasons = [each["reason"] for each in result.report["missed"]]
    return result


HIT, MISS, BYPASS = (1, 0, 0), (0, 1, 0), (0, 0, 1)


def same_as_bare(project, script, *outputs, flags=(), **how):
    """Check that a script writes and prints under kcache what it does without. Return that run."""

    def taken(process):
        files = [(Path(name).read_bytes(), os.stat(name).st_mode) for name in outputs]
        for name in outputs:
            os.unlink(name)
        return process.stdout, process.stderr, files

    expected = taken(bare(project, script, **how))
    result = run(project, script, *flags, **how)
    assert taken(result) == expected
    return result
