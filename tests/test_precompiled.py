"""Speed never changes a result."""

import pytest
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, value_in

import kcache
from kcache.api import pipeline_of
from kcache.cache import schedule, sources
from kcache.compiler import binary


@pytest.fixture
def compile_in_one_worker(project):
    cache = kcache.Cache()
    pool = pipeline_of(cache).new_pool(1)
    if not pool.features.has_pch:
        pytest.skip("this NVRTC has no precompiled headers")

    def compile(source, precompile=True, **arguments):
        (job,) = sources.jobs(pipeline_of(cache), [kcache.Kernel(source, **arguments)], "sm_90", ())
        return pool.compile(job, precompile)

    yield compile
    pool.close()


def test_same_code_key_and_log_as_a_plain_compile(compile_in_one_worker):
    source = "#include <cupy/complex.cuh>\ntypedef float T;\n#include <cuda_fp16.h>\n"
    source += "__global__ void k(T* x) { int unused; *x = __LINE__ + float(half(x[1])); }"
    plain, fast = compile_in_one_worker(source, False), compile_in_one_worker(source)
    assert (plain.built.pch, fast.built.pch) == (False, True)
    assert (binary.code(fast.binary), fast.key, fast.log) == (
        binary.code(plain.binary),
        plain.key,
        plain.log,
    )
    assert "kernel.cu(4)" in fast.log


def test_a_header_that_is_edited_or_shadowed_gives_new_code(project, compile_in_one_worker):
    def value():
        entry = compile_in_one_worker("#include <v.h>" + KERNEL, include=["a", "b"])
        assert entry.built.pch
        return value_in(entry.binary)

    project.write({"b/v.h": IS_A})
    assert value() == value() == A
    project.write({"b/v.h": IS_B})
    assert value() == B
    project.write({"a/v.h": IS_A})
    assert value() == A


def test_a_source_in_another_folder_gets_its_own_header(project, compile_in_one_worker):
    source = '#include "v.h"' + KERNEL
    project.write({"a/k.cu": source, "a/v.h": IS_A, "b/k.cu": source, "b/v.h": IS_B})
    assert [value_in(compile_in_one_worker(f"{d}/k.cu").binary) for d in "ab"] == [A, B]


def test_an_include_is_not_moved_above_a_typedef_that_it_affects(project, compile_in_one_worker):
    project.write({"inc/h.h": "#define short int"})
    body = f"\n#define V (sizeof(T) == 2 ? {A} : {B}){KERNEL}"
    entry = compile_in_one_worker(f"typedef short T;\n#include <h.h>{body}", include=["inc"])
    assert value_in(entry.binary) == A


def test_warnings_of_headers_and_errors_are_the_plain_ones(project, compile_in_one_worker):
    project.write({"inc/h.h": "#warning mind this", "inc/ok.h": ""})
    assert "mind this" in compile_in_one_worker("#include <h.h>\n", include=["inc"]).log
    logs = set()
    for precompile in (True, False):
        with pytest.raises(kcache.CompileError) as raised:
            compile_in_one_worker("#include <ok.h>\nwrong;", precompile, include=["inc"])
        logs.add(raised.value.log)
    assert len(logs) == 1


@pytest.mark.usefixtures("compile_in_one_worker")
@pytest.mark.parametrize("setting", ["1", "0"])
def test_warm_shares_one_among_workers_and_entries_depend_on_it(project, setting):
    project.write({f"k{n}.cu": f'#include "v.h"\n// {n}{KERNEL}' for n in range(6)} | {"v.h": IS_A})
    project.write({"kcache.toml": '[[kernel]]\nsource = "*.cu"\narch = "90"'})
    project.run("warm", "-j3", env={"KCACHE_PCH": setting})
    used = {project.json("inspect", f"k{n}")["entries"][0]["precompiled_header"] for n in range(6)}
    assert used == {setting == "1"}
    assert project.json("verify", "--rebuild")["rebuilt"] == 6
    project.write({"v.h": IS_B})
    assert project.json("warm", "--check", status=1)["stale"] == 6


def test_long_compiles_start_first_and_a_lone_kernel_gets_no_header(project):
    texts = ["int a;\n", "#include <cub/cub.cuh>\n", "int b;\n"]
    jobs = sources.jobs(pipeline_of(kcache.Cache()), [*map(kcache.Kernel, texts)], "90", ())
    steps = schedule.plan(jobs, 2, True, {jobs[2].request.source_digest: 30})
    assert steps == [(2, False), (1, False), (0, False)]
