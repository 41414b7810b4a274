"""On idle cores, a miss has slow headers precompiled for the kernels that are likely to follow."""

import os
from pathlib import Path

import pytest
from cupy_programs import elementwise
from services import service_in_this_process
from support import jobs_of, needs_nvrtc, profile_of, read_entry, wait_until

import kcache
from kcache.ipc.messages import CompileOptions, SpeculationContext
from kcache.service import capacity
from kcache.tools.pch_folder import PchFolder

pytestmark = [needs_nvrtc(12, 8), pytest.mark.long]

WITH_CUB = """#include <cub/block/block_reduce.cuh>
extern "C" __global__ void %s(float* x) { *x = cub::BlockReduce<float, 64>().Sum(x[1]); }"""


@pytest.fixture
def compile_it(project, tmp_path, monkeypatch):
    """Yield a function that has a service with four slots compile a job, and returns its entry."""
    monkeypatch.setattr(capacity, "workers", lambda _: 4)
    speculation = SpeculationContext("program", (profile_of(),), modules=("cupy",))
    pch_folder = PchFolder(str(tmp_path / "headers"), 1 << 30)
    options = CompileOptions(str(project.store), speculation=speculation, pch_folder=pch_folder)
    with service_in_this_process(sorted(os.sched_getaffinity(0))) as get:

        def compile_it(job):
            get(job, options)
            (path,) = project.store.glob(f"v2/entries/*/{job.request.digest}/*")
            return read_entry(path)

        yield compile_it


def large_pchs(tmp_path):
    return [path for path in Path(tmp_path).glob("headers/*.pch") if path.stat().st_size > 50 << 20]


def test_a_native_miss_does_not_wait_for_its_header_but_the_next_one_has_it(
    project, compile_it, tmp_path
):
    jobs = jobs_of(kcache.Kernel(WITH_CUB % "first"), kcache.Kernel(WITH_CUB % "second"))
    first, second = (x._replace(context=x.context._replace(library="libnvrtc.so")) for x in jobs)
    assert not compile_it(first).built.pch
    seeded = wait_until(lambda: large_pchs(tmp_path))
    assert compile_it(second).built.pch and large_pchs(tmp_path) == seeded
    assert project.json("list")["total_entries"] == 2


def test_cupys_first_miss_has_the_headers_of_its_reductions_precompiled(
    project, compile_it, tmp_path
):
    compile_it(*jobs_of(kcache.Kernel(elementwise())))
    wait_until(lambda: large_pchs(tmp_path))
    assert project.json("list")["total_entries"] == 1
