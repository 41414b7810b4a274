"""From a frozen crash to a clean frozen run, by the commands that the messages name."""

import sys

import pytest
from support import named_commands

pytestmark = pytest.mark.gpu

PROGRAM = """
import sys, cupy, cupyx.scipy.ndimage
x = cupy.ones((int(sys.argv[1]), 1024, 1024), "float32")
y = cupy.sqrt(x * 4) + x
print(float(y[:, ::2].max(axis=1).mean()), float(y.sum(axis=0).min()) / len(x))
print(float(cupyx.scipy.ndimage.maximum_filter(y, footprint=cupy.eye(3)[None])[0, 0, 0]))
"""


def test_a_program_that_was_recorded_on_small_arrays_runs_on_large_ones(project):
    small, large = (("--", sys.executable, "-c", PROGRAM, slices) for slices in (8, 600))
    project.run("run", "--record=r.jsonl", "--cache-dir=ci", *small)
    project.run("warm", "r.jsonl")
    expected = project.run("run", "--frozen", *small).stdout

    said = project.run("run", "--frozen", *large, status=None).stderr
    assert "The cause: an array over 2 GiB." in said
    build, audit = named_commands(said.rpartition("FrozenMissError: ")[2])
    project.run(*build)
    assert "an array over 2 GiB: " in project.run(*audit[:-2], *large, status=1).stderr
    assert project.run("run", "--frozen", "--strict", *large).stdout == expected == "3.0 3.0\n3.0\n"
    assert "source" not in project.json("stats")["misses_by_reason"]
