"""A precompiled header never changes a compile's result."""

import random
from contextlib import closing

import pytest
import support
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, profile_of, value_in

import kcache
from kcache import settings
from kcache.cache import schedule
from kcache.clients.components import Components
from kcache.ipc.messages import CompileOptions
from kcache.service.pool import Pool
from kcache.tools import binaries as binary
from kcache.tools.nvrtc.pch import leading_includes
from kcache.tools.running import Precompile

CUPY_HEAD = "#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n"


def jobs_of(*texts, defines=({},)):
    return support.jobs_of(*(kcache.Kernel(t, defines=each) for t in texts for each in defines))


def plan(jobs, slots, recorded=()):
    """Schedule the jobs. `recorded` has the seconds that the first few took in an earlier build."""
    timed = [job.with_seconds(seconds) for job, seconds in zip(jobs, recorded, strict=False)]
    return schedule.plan(schedule.costs([*timed, *jobs[len(timed) :]], True), slots)


@pytest.fixture(params=[Precompile.SHARED, Precompile.INLINE], ids=["shared", "inline"])
def compile_in_one_worker(request, project):
    pool = Pool(profile_of().compiler)

    def compile(source, precompile=True, **arguments):
        (job,) = support.jobs_of(kcache.Kernel(source, **arguments))
        options = CompileOptions("", precompile=request.param if precompile else Precompile.NEVER)
        if (entry := pool.compile(job, options, lambda: None)).failed:
            raise entry.compile_error(job.name, entry.log)
        return entry

    with closing(pool):
        if not pool.features(lambda: None).has_pch:
            pytest.skip("this NVRTC has no precompiled headers")
        yield compile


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


@pytest.fixture(params=["on disk", "in memory"])
def with_header(request, project):
    """Gives the arguments for a header of the user's. Its name may look like the toolkit's."""

    def arguments(name, content):
        project.write({f"inc/{name}": content})
        return {"include": ["inc"]} if request.param == "on disk" else {"headers": {name: content}}

    return arguments


@pytest.mark.parametrize("name", ["h.h", "cuda_h.h"])
def test_an_include_is_not_moved_above_a_typedef_that_it_affects(
    compile_in_one_worker, with_header, name
):
    source = f"#include <cupy/complex.cuh>\ntypedef short T;\n#include <{name}>\n"
    source += f"#define V (sizeof(T) == 2 ? {A} : {B}){KERNEL}"
    entry = compile_in_one_worker(source, **with_header(name, "#define short int"))
    assert value_in(entry.binary) == A
    assert entry.built.pch or name != "h.h"


@pytest.mark.parametrize(
    ("middle", "arguments"),
    [
        ("typedef half T;\n", {}),
        ("typedef H T;\n", {"defines": {"H": "half"}}),
        ("typedef short T;\n", {"defines": {"short": "__half"}}),
        ("\N{NO-BREAK SPACE}", {}),
        ("// ??/\n", {"options": ["--std=c++14"]}),
        ("// \\\n", {}),
    ],
)
def test_a_header_does_not_mend_a_broken_source(compile_in_one_worker, middle, arguments):
    source = f"#include <cuda/std/version>\n{middle}#include <cuda_fp16.h>\n__half h;\n"
    for precompile in (False, True):
        with pytest.raises(kcache.CompileError):
            compile_in_one_worker(source, precompile, **arguments)


@pytest.mark.parametrize(
    ("head", "found"),
    [
        ("/* A licence.\n * #include <b>\n */\n\n// and more\n", "a"),
        ("/* one */ int i; /* two */\n", ""),
        ("/* not closed *\\\n/ int i; /* */\n", ""),
        ("#include <cupy/complex.cuh>\ntypedef complex<float> T;\ntypedef T U;\n", "ca"),
        ("typedef complex<float> T;\n", ""),
    ],
)
def test_what_may_stand_before_a_precompiled_include(project, head, found):
    (job,) = jobs_of(f"{head}#include <cuda/a>\nint last;")
    parts = leading_includes.split(job.request, job.hints)
    lines = {"a": "#include <cuda/a>\n", "c": "#include <cupy/complex.cuh>\n"}
    assert parts.prefix == "".join(map(lines.get, found))
    assert parts.rest.count("\n") == job.request.source.count("\n")


@pytest.mark.long
def test_any_leading_lines_compile_as_they_do_without_a_pch(project, compile_in_one_worker):
    project.write({"inc/h.h": "#pragma once\n#define short int\n"})
    lines = ["#include <h.h>", "#include <cupy/math_constants.h> // c", "#include <cuda/x>", ""]
    lines += ["typedef short T;", "typedef T U;", "/* a", "*/", "/* b */", "// \\", "#define T int"]
    rng, precompiled = random.Random(7), 0

    def outcome(source, precompile, defines):
        try:
            entry = compile_in_one_worker(source, precompile, include=["inc"], defines=defines)
        except kcache.CompileError as error:
            return False, error.log
        return entry.built.pch, (binary.code(entry.binary), entry.key, entry.log)

    for _ in range(40):
        leading_lines = rng.choices(lines, [4, 6, 1, 1, 3, 1, 1, 1, 1, 1, 1], k=rng.randint(1, 4))
        source = "\n".join([*leading_lines, "", "#define V __LINE__ * sizeof(short)", KERNEL])
        defines = rng.choice([{}, {"FIRST_PASS": 1}])
        (_, plain), (used, fast) = (outcome(source, way, defines) for way in (False, True))
        assert fast == plain, source
        precompiled += used
    assert precompiled > 10


def test_the_passes_of_a_reduction_share_a_header(project, compile_in_one_worker):
    source = f"#include <cupy/complex.cuh>\n#if FIRST_PASS\n{IS_A}\n#else\n{IS_B}\n#endif{KERNEL}"
    passes = [{"FIRST_PASS": 1}, {"SECOND_PASS": 1}, {}]
    assert len({leading_includes.cost(job).group for job in jobs_of(source, defines=passes)}) == 1
    for defines, value in zip(passes, [A, B, B], strict=True):
        plain, fast = (compile_in_one_worker(source, way, defines=defines) for way in (False, True))
        assert (fast.built.pch, value_in(fast.binary), fast.key) == (True, value, plain.key)


@pytest.mark.parametrize("name", ["h.h", "cuda_h.h"])
def test_a_header_that_asks_for_the_pass_sees_it(compile_in_one_worker, with_header, name):
    header = f"#define JOIN(a, b) a##b\n#if JOIN(FIRST_, PASS)\n{IS_A}\n#else\n{IS_B}\n#endif"
    entry = compile_in_one_worker(
        f"#include <{name}>{KERNEL}", defines={"FIRST_PASS": 1}, **with_header(name, header)
    )
    assert value_in(entry.binary) == A
    assert entry.built.pch or name != "h.h"


def test_a_pass_that_is_defined_again_gives_the_plain_warning(compile_in_one_worker):
    source = "#include <cupy/complex.cuh>\n#define FIRST_PASS 2\n"
    plain, fast = (
        compile_in_one_worker(source, way, defines={"FIRST_PASS": 1}).log for way in (False, True)
    )
    assert "FIRST_PASS" in plain
    assert fast == plain


def test_a_header_that_names_the_source_names_each_one(project, compile_in_one_worker, with_header):
    arguments = with_header("h.h", "__device__ const char base[] = __BASE_FILE__;")
    for name in ("one.cu", "two.cu"):
        project.write({name: "#include <h.h>\n__global__ void k(const char** x) { *x = base; }"})
        assert name.encode() in compile_in_one_worker(name, **arguments).binary


def test_a_headers_warning_reaches_every_kernel(compile_in_one_worker, with_header):
    arguments = with_header("h.h", "#warning mind this")
    for number in range(3):
        assert "mind this" in compile_in_one_worker(f"#include <h.h>\n// {number}", **arguments).log


def test_a_kernels_own_warning_does_not_cost_it_the_header(compile_in_one_worker):
    entry = compile_in_one_worker(f"{CUPY_HEAD}#warning mind this")
    assert (
        entry.built.pch
        and entry.log == compile_in_one_worker(entry.inputs.request.source, False).log
    )


def test_warnings_of_headers_and_errors_are_the_plain_ones(project, compile_in_one_worker):
    project.write({"inc/h.h": "#warning mind this", "inc/ok.h": ""})
    assert "mind this" in compile_in_one_worker("#include <h.h>\n", include=["inc"]).log
    logs = set()
    for precompile in (True, False):
        with pytest.raises(kcache.CompileError) as raised:
            compile_in_one_worker("#include <ok.h>\nwrong;", precompile, include=["inc"])
        logs.add(raised.value.log)
    assert len(logs) == 1


@support.needs_nvrtc(12, 8)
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
    jobs = jobs_of("int a;\n", "#include <cub/cub.cuh>\n", "int b;\n")
    steps = plan(jobs, 2, [0, 0, 30])
    assert steps == [(2, Precompile.NEVER), (1, Precompile.IF_CACHED), (0, Precompile.NEVER)]


def test_a_long_compile_does_not_go_last_for_a_header(project):
    jobs = jobs_of("int a;\n", *(f"{CUPY_HEAD}int a{n};\n" for n in range(30)))
    assert [step.number for step in plan(jobs, 1, [3, 60, 59])[:3]] == [1, 2, 0]


@pytest.mark.parametrize(
    ("slots", "reductions", "without_header"),
    [(2, 4, set()), (16, 4, {"cub"}), (16, 12, {"cub"}), (16, 24, set()), (128, 4, {"cub"})],
)
def test_only_a_few_kernels_that_would_end_last_go_without_a_header(
    project, slots, reductions, without_header
):
    kinds = {
        "plain": (110, ""),
        "filter": (11, "#include <cupy/cuda_workaround.h>\n"),
        "cub": (reductions, "#include <cub/block/block_reduce.cuh>\n"),
    }
    names = [name for name, (count, _) in kinds.items() for _ in range(count)]
    jobs = jobs_of(*(f"{CUPY_HEAD}{kinds[name][1]}int a{n};\n" for n, name in enumerate(names)))
    steps = plan(jobs, slots)
    assert sorted(step.number for step in steps) == list(range(len(jobs)))
    assert {names[n] for n, way in steps if way is not Precompile.SHARED} == without_header
    assert names[steps[0].number] == "cub"


@support.needs_nvrtc(12, 8)
@pytest.mark.parametrize(
    ("head", "first"), [(CUPY_HEAD, True), ("#include <cuda_fp16.h>\n", False)]
)
def test_a_program_precompiles_cupys_headers_at_once_and_others_when_they_recur(head, first):
    with closing(Components(settings.load())) as components:
        answers = map(components.resolver.get, jobs_of(f"{head}int a;\n", f"{head}int b;\n"))
        assert [answer.entry.built.pch for answer in answers] == [first, True]
