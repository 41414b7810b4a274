"""Real libraries under the C library. The programs are those of the benchmarks."""

import importlib.util
import sys

import pytest
from support import REPOSITORY, gpus

pytestmark = pytest.mark.gpu

PROGRAMS = {  # what each needs, and the clients whose kernels it stores
    "compute": ("cuda.compute", {"cuda.compute"}),
    "core": ("cuda.core", {"cuda.bindings"}),
    "special": ("torch", {"torch"}),
    "water": ("openmm", {"openmm"}),
    "mixed": ("torch cuda.compute", {"cupy", "torch", "cuda.compute"}),
}


def program(name, needs):
    for module in needs.split():
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    return sys.executable, REPOSITORY / f"benchmarks/programs/{name}.py"


def new_home(project, name):
    project.write({f"{name}/.cache/x": ""})
    home = project.root / name
    return {"HOME": home, "XDG_CACHE_HOME": home / ".cache", "OPENMM_CACHE_DIR": home}


@pytest.mark.parametrize("name", PROGRAMS)
def test_recorded_warmed_with_no_gpu_and_run_frozen(project, name):
    command, home = program(name, PROGRAMS[name][0]), new_home(project, "used")
    stock = project.run(*command, program=[], env=home).stdout
    record = ("run", "--record=r.jsonl", "--strict", "--cache-dir=ci", "--")
    # The stock run has filled the libraries' own caches in this home folder.
    assert project.run(*record, *command, env=home).stdout == stock
    target = f"--arch={gpus()[0].capability}"
    project.run("warm", "r.jsonl", "--strict", target, env={"CUDA_VISIBLE_DEVICES": ""})
    frozen = project.run(
        "run", "--frozen", "--strict", "--", *command, env=new_home(project, "new")
    )
    assert frozen.stdout == stock and "kcache" not in frozen.stderr
    clients = project.json("stats")["clients"]
    assert {client for client, counts in clients.items() if counts["hits"]} == PROGRAMS[name][1]


def test_cudnns_programs_are_counted_and_neither_read_nor_stored(project):
    command = program("attention", "torch")
    stock = project.run(*command, program=[], env=new_home(project, "stock")).stdout
    frozen = project.run("run", "--frozen", "--", *command, env=new_home(project, "new"))
    assert frozen.stdout == stock and "cudnn" in frozen.stderr and not project.keys()
    assert project.json("stats")["bypassed"].keys() == {"private entry point"}
