import importlib.util
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import servers
from freshness_cases import IS_B
from support import KERNEL, children, counts, finish, profile_of, wait_until


@pytest.fixture
def dask(tmp_path):
    servers.need(importlib.util.find_spec("distributed"), "the cluster extra")
    (folder := tmp_path / "dask").mkdir()
    with closing(servers.Dask(folder)) as cluster:
        yield cluster


@pytest.mark.short
@pytest.mark.long
def test_two_workers_build_what_a_local_warm_would(project, dask):
    dask.add_worker("one")
    dask.add_worker("two")
    project.with_matrix(6)
    assert counts(project.json("warm", "--scheduler", dask.address)) == (6, 0, 0)
    assert {
        k["key"] for k in project.json("warm", "--cache-dir=local")["kernels"]
    } == project.keys()
    project.write({"k.cu": "wrong;"})
    failed = project.run("warm", "--scheduler", dask.address, status=1).stderr
    assert "k.cu(1): error" in failed and "refusing" not in failed


@pytest.mark.long
def test_a_lost_workers_kernels_are_built_by_another(project, dask):
    dask.add_worker("lost")
    dask.add_worker("left")
    project.with_matrix(20)
    project.write({"k.cu": "#include <cuda/std/array>" + KERNEL})
    warm = project.start("warm", "--scheduler", dask.address)
    wait_until(lambda: any(map(children, children(dask.workers["lost"].pid))))
    servers.stop(dask.workers["lost"])
    assert len(project.keys()) < 20 and "20 built" in finish(warm).stdout


@pytest.mark.long
def test_workers_that_differ_are_refused_by_name(project, dask, tmp_path, other_nvrtc):
    # A CuPy with one header of its own, as far as a compile can tell.
    headers = Path(profile_of().before[0]).parents[2]
    patched = tmp_path / "site/cupy"
    shutil.copytree(headers, patched / "_core/include", ignore=shutil.ignore_patterns("_cccl"))
    for name in ("__init__.py", "_version.py"):
        shutil.copy(headers.parents[1] / name, patched)
    (patched / "_core/include/cupy/math_constants.h").write_text(IS_B)
    dask.add_worker("odd-compiler", **other_nvrtc)
    dask.add_worker("odd-headers", PYTHONPATH=str(patched.parent))
    project.with_matrix(2)
    project.write({"k.cu": "#include <cupy/math_constants.h>" + KERNEL})
    refused = project.run("warm", "--scheduler", dask.address, status=1).stderr
    assert "worker odd-compiler" in refused and "worker odd-headers" in refused
    assert "math_constants.h changed" in refused and not project.keys()
    dask.add_worker("good")
    assert counts(project.json("warm", "--scheduler", dask.address)) == (2, 0, 0)


@pytest.mark.long
def test_a_scheduler_or_a_worker_without_kcache_gets_a_plain_message(project, dask, tmp_path):
    project.write({"site/sitecustomize.py": "import sys; sys.modules['kcache'] = None"})
    project.with_matrix(1)
    without = {"PYTHONPATH": str(project.root / "site")}
    with closing(servers.Dask(tmp_path, **without)) as bare:
        said = project.run("warm", "--scheduler", bare.address, status=1).stderr
    assert "scheduler" in said and "can't import kcache" in said and said.count("\n") == 1
    dask.add_worker("bare", **without)
    said = project.run("warm", "--scheduler", dask.address, status=1).stderr
    assert "worker bare" in said and "can't import kcache" in said


@pytest.mark.nvcc
@pytest.mark.long
def test_workers_run_nvcc_and_link(project, dask):
    dask.add_worker("one")
    project.with_header()
    kernel = '[[kernel]]\nsource = "k.cu"\narch = "90"\noptions = "-dc"\n'
    project.write({"kcache.toml": f'{kernel}{kernel}backend = "nvcc"'})
    assert counts(project.json("warm", "--scheduler", dask.address)) == (2, 0, 0)
    project.run("warm", "--cache-dir=local")
    assert {path.name for path in Path("local").glob("v2/entries/*/*/*")} == project.keys()
    assert len(project.keys()) == 3
