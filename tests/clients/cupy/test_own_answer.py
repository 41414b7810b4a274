"""Calls whose result a careless cache would change. Stock CuPy is the oracle."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from cupy_programs import OTHER_CUPYS, PRELUDE, cupy_environment, python, same_as_stock
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, counts, needs_nvrtc, nvrtc_library, value_in

import kcache
from kcache.tools.nvrtc import options

VALUE = f"def value(cubin): print([n for n in ({A}, {B}) if n.to_bytes(4, 'little') in cubin])\n"
SPECIFIC = f"#ifdef __CUDA_ARCH_SPECIFIC__\n{IS_A}#else\n{IS_B}#endif{KERNEL}"
WGMMA = 'extern "C" __global__ void mma() { asm volatile("wgmma.fence.sync.aligned;"); }'
HIDDEN = "namespace { __device__ int n; } __global__ void k(int* x) { *x = n++; }\n"
# The options in NVRTC's manual up to release 13.5, with a value for each that takes one.
RECORDABLE = """
    --device-c --device-w --relocatable-device-code=true --extensible-whole-program
    --tile-preview=SIMT --enable-tile --simt-only --default-tile -default-tile
    --diagnose-implicit-tile-var --device-debug --generate-line-info --dopt=on --Ofast-compile=max
    --ptxas-options=-O1 -Xptxas=-v,-dlcm=ca --maxrregcount=32 --ftz=true --prec-sqrt=false
    --prec-div=false --fmad=false --fno-signed-zeros --ffinite-math-only --use_fast_math
    --extra-device-vectorization --modify-stack-limit=false --dlink-time-opt --gen-opt-lto
    --jump-table-density=50 --device-stack-protector=true --no-cache --frandom-seed=1
    --define-macro=A --undefine-macro=A --include-path=. --pre-include=v.h --no-source-include
    --std=c++14 --builtin-move-forward=false --builtin-initializer-list=false --pch-verbose=false
    --pch-messages=false --instantiate-templates-in-pch=false --disable-warnings --Wreorder
    --Wconversion --warning-as-error=reorder -Werror=all-warnings --fmax-errors=3 --restrict
    --device-as-default-execution-space --device-int128 --device-float128
    --optimization-info=inline --version-ident=true --display-error-number
    --no-display-error-number --diag-error=177 --diag-suppress=177,550 --diag-warn=177
    --brief-diagnostics=true -brief-diag=true --split-compile=2 --minimal --utf-8 --pch
""".split()  # noqa: SIM905
PASSED_THROUGH = """
    --tile-only --optix-ir --use-bundled-headers=out --create-pch=out.pch --use-pch=none
    --pch-dir=. --time=out.csv --fdevice-syntax-only --fdevice-time-trace=out -I-
""".split()  # noqa: SIM905
CACHEABLE = ["-Xptxas=--options-file=ptxas.txt", "-Xcudafe=--list=out.txt", "-Xnvvm=-opt=0"]


@pytest.mark.long
@needs_nvrtc(12, 9)
def test_a_targets_suffix_is_kept_recorded_and_warmed(project):
    body = f"{VALUE}value(nvrtc({SPECIFIC!r}, '-arch=sm_90a')); value(nvrtc({SPECIFIC!r}))\n"
    body += f"raw_module({WGMMA!r}, '-arch=compute_90a')"
    assert same_as_stock(project, body) == f"[{A}]\n[{B}]\n"
    project.run("run", "--record=r.jsonl", *python(body))
    warmed = project.run("warm", "r.jsonl", "--arch=80,90", "--cache-dir=new", "--json")
    built = sorted(kernel["arch"] for kernel in json.loads(warmed.stdout)["kernels"])
    assert built == ["sm_80", "sm_90", "sm_90a", "sm_90a"]
    assert "2 kernels recorded for sm_90a can't be built for sm_80" in warmed.stderr
    project.run("run", "--frozen", "--cache-dir=new", *python(body))


def test_every_option_has_its_class():
    for option in RECORDABLE:
        assert all(map(options.is_recordable, options.parse([option]).options)), option
    for option in CACHEABLE:
        assert not any(map(options.is_recordable, options.parse([option]).options)), option
    for option in PASSED_THROUGH:
        with pytest.raises(kcache.UsageError):
            options.parse([option])


@pytest.mark.long
def test_no_option_breaks_a_program_or_changes_what_it_gets(project):
    project.write({"v.h": IS_A, "ptxas.txt": "-O1"})
    slips = [
        "",
        " ",
        "--G",
        "-std c++14",
        "-D=",
        "-I",
        "-G=",
        "\xa0-w",
        "-arch=90",
        "-ftz=1",
        "-DA 2",
    ]
    body = f"""{VALUE}
for option in {[*RECORDABLE, *PASSED_THROUGH, *CACHEABLE, *slips]}:
    before = set(os.listdir())
    try:
        value(nvrtc({IS_A + KERNEL!r}, option))
    except (compiler.CompileException, RuntimeError) as error:
        print(option, re.sub(r"/\\S*/", "", str(error)))
    for name in sorted(set(os.listdir()) - before - {{"kern.pch"}}):
        print(option, "wrote", name, os.system(f"rm -r {{name}}"))
"""
    assert same_as_stock(project, body).count(f"[{A}]") > 30


@needs_nvrtc(12, 9)  # older releases reject a repeated option
def test_the_log_is_nvrtcs_own_and_names_the_callers_files(project):
    project.write({"inc/w.h": "__device__ void w() { int unused; }"})
    shutil.copytree("inc", "other")
    body = f"""
source = "#include <w.h>\\n__global__ void k() {{ int idle; }}"
for folder, name, more in [("inc", "a.cu", "-ftz=true"), ("./other/", "b.cu", "-ftz=false")]:
    log = io.StringIO()
    try:
        nvrtc(source, "-I" + folder, more, "-ftz=true", filename=name, log_stream=log)
        nvrtc("wrong;", filename=name)
    except compiler.CompileException as error:
        print(re.sub(r"{project.root.parts[0]}\\S*/tmp\\w+/", "", log.getvalue() + str(error)))
"""
    said = same_as_stock(project, body)
    assert "inc/w.h(1)" in said and "a.cu(2)" in said and "ftz" in said


@needs_nvrtc(12, 9)
def test_remarks_of_ptxas_stay_in_the_log(project):
    mma = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %4, 1, 1, 1, 0, 0;"
    results = ", ".join(f'"+f"(x[{n}])' for n in range(4))
    source = (
        f'__global__ void k(float* x, long a) {{ asm volatile("{mma}" : {results} : "l"(a)); }}'
    )
    body = f"nvrtc({source!r}, '-arch=sm_90a', log_stream=sys.stdout)"
    assert "warpgroup" in same_as_stock(project, body)


@pytest.mark.parametrize(
    ("head", "files", "variables"),
    [
        ('#include "kernel.cu"', {"inc/kernel.cu": IS_A}, {}),
        ('#include "v.h"', {"inc/v.h": IS_A, "v.h": IS_B}, {}),
        ('#include "v.h"', {"inc/v.h": IS_B, "v.h": IS_A}, {"CUPY_CACHE_IN_MEMORY": 1}),
        ("#include <v.h>", {"inc/v.h": f"// \0\n{IS_A}"}, {}),
        (f"#ifndef V\n{IS_A}#include __FILE__\n#undef k\n#else\n#define k inner\n#endif", {}, {}),
    ],
)
@pytest.mark.long
def test_includes_mean_what_they_do_in_a_raw_module(project, head, files, variables):
    project.write(files)
    body = f"""{VALUE}
real = compiler._NVRTCProgram.compile
def spy(program, *arguments):
    result = real(program, *arguments)
    if program.src:
        value(result[0])
    return result
compiler._NVRTCProgram.compile = spy
raw_module({head + KERNEL!r}, "-Iinc", name_expressions=["k"])
"""
    assert same_as_stock(project, body, variables) == f"[{A}]\n"


def test_a_header_in_memory_outranks_a_file_for_a_pre_include(project):
    project.write({"b/c.h": IS_B})
    arguments = {"headers": {"c.h": IS_A}, "include": ["b"], "options": ["--pre-include=c.h"]}
    assert value_in(project.build(KERNEL, **arguments).binary) == A


def test_relocatable_code_holds_its_own_files_name(project):
    project.write({"a.cu": HIDDEN, "b.cu": HIDDEN, "moved/b.cu": HIDDEN})
    project.write({"c.cu": IS_A + KERNEL, "d.cu": IS_A + KERNEL})
    files = ["a.cu", "b.cu", "moved/b.cu", "a.cu", "c.cu", "d.cu"]
    built = [project.build(file, "compute_90", options=["-dc"]) for file in files]
    assert [re.search(rb"_(\w)_cu_", o.binary)[1] for o in built[:4]] == [b"a", b"b", b"b", b"a"]
    assert [o.status for o in built[:4]] == ["built", "built", "cached", "cached"]
    assert "the code holds that name" in built[1].reason
    assert (built[5].status == "cached") == (b"_c_cu_" not in built[4].binary)
    assert {project.build(file, emit="ltoir").status for file in ("c.cu", "d.cu")} == {"built"}


@needs_nvrtc(12, 8)
def test_a_precompiled_header_keeps_pragma_once_through_a_link(project):
    project.write({"v.h": f"#pragma once\n{IS_B}", "inc/x": ""})
    Path("inc/v.h").symlink_to("../v.h")
    source = f'#include "v.h"\n#undef V\n{IS_A}#include "inc/v.h"{KERNEL}'
    project.write({f"k{n}.cu": f"{source}// {n}" for n in range(4)})
    with kcache.Cache() as cache:
        built = cache.build(*sorted(Path().glob("*.cu")), arch="90", jobs=1)
    assert [(value_in(outcome.binary), outcome.log) for outcome in built] == [(A, "")] * 4


def test_build_warns_when_a_default_overrides_an_option(project):
    project.write({"k.cu": IS_A + KERNEL})
    build = ("build", "k.cu", "--arch=90", "--option=-ftz=false")
    assert "override --ftz=false" in project.run(*build).stderr
    assert project.run(*build, "--no-cupy-defaults").stderr == ""


@pytest.mark.parametrize("cupy_path", ["", *OTHER_CUPYS])
@pytest.mark.long
def test_saved_source_is_where_a_debug_build_says_and_replays(project, cupy_path):
    env = cupy_environment(cupy_path) | {"CUPY_CACHE_SAVE_CUDA_SOURCE": 1}
    body = f"raw_module({IS_A + KERNEL!r}, '-lineinfo', '-I/usr/share', '-I..', '-I/usr/share')\n"
    body += f"nvrtc({IS_B + KERNEL!r}, '-lineinfo')"
    project.run("run", "--record=r.jsonl", *python(body), env=env)
    (saved,) = Path(os.environ["CUPY_CACHE_DIR"]).glob("*.cu")
    assert saved.read_text() == IS_A + KERNEL
    binaries = b"".join(path.read_bytes() for path in project.entry_files())
    assert saved.name.encode() in binaries and bytes(saved.parent) in binaries
    saved.unlink()
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new", env=env)
    project.run("run", "--frozen", "--cache-dir=new", *python(body), env=env)
    assert saved.exists()


@pytest.fixture
def upgrade(other_nvrtc, tmp_path):
    """Yield the path of a private copy of NVRTC, and a Python statement that replaces the copy."""
    folder = tmp_path / "own/site-packages/nvidia/cuda_nvrtc/lib"
    shutil.copytree(Path(other_nvrtc["LD_PRELOAD"]).parent, folder, symlinks=True)
    library = str(folder / Path(nvrtc_library()).name)
    statement = f"import shutil; os.replace(shutil.copy({nvrtc_library()!r}, 'new'), {library!r})\n"
    yield library, statement
    shutil.rmtree(folder)


@pytest.mark.parametrize("is_known", [True, False])
def test_a_program_keeps_its_nvrtc_through_an_upgrade(project, upgrade, is_known):
    library, replace = upgrade
    first = f"nvrtc({IS_A + KERNEL!r})\n"
    project.run("run", *python(first), env={"LD_PRELOAD": library})
    stored = project.keys()
    body = f"{VALUE}{first * is_known}{replace}value(nvrtc({IS_B + KERNEL!r}))"
    result = project.run("run", *python(body), env={"LD_PRELOAD": library})
    assert result.stdout == f"[{B}]\n" and "was replaced" in result.stderr
    assert project.keys() == stored


def test_the_library_goes_on_with_an_upgraded_nvrtc(project, upgrade):
    library, replace = upgrade
    build = f"print(cache.build({IS_A + KERNEL!r}, arch='90')[0].status)\n"
    body = f"import os, kcache; cache = kcache.Cache()\n{build}{replace}{build}"
    result = project.run("-c", body, program=[sys.executable], env={"LD_PRELOAD": library})
    assert result.stdout == "built\nbuilt\n"
    assert len({entry["compiler"] for entry in project.json("inspect", "k")["entries"]}) == 2


@pytest.mark.skipif("TEST_CONDA_PYTHON" not in os.environ, reason="needs conda's CuPy 13.6")
def test_condas_cupy_13_for_cuda_13_beside_a_cuda_12(project):
    """The conda environment is not activated, and the tests' own NVRTC is on the loader's path."""
    conda = os.environ["TEST_CONDA_PYTHON"]
    paths = [str(Path(kcache.__file__).parent.parent)]
    env = {
        "LD_LIBRARY_PATH": os.path.dirname(nvrtc_library()),
        "PYTHONPATH": os.pathsep.join(paths),
    }
    source = f"#include <cuda_fp16.h>\n#if __CUDACC_VER_MAJOR__ == 13\n{IS_A}#endif{KERNEL}"
    project.write({"k.cu": source})
    program = ("--", conda, "-c", f"{PRELUDE}raw_module({source!r}, '-lineinfo')")
    in_conda = {"program": [conda, "-m", "kcache"], "env": env}
    assert counts(project.json("build", "k.cu", "--arch=90", **in_conda)) == (1, 0, 0)
    assert project.run("run", "--record=r.jsonl", *program, **in_conda).stderr.count("\n") == 2
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new", **in_conda)
    project.run("run", "--frozen", "--cache-dir=new", *program, **in_conda)
    project.run("doctor", **in_conda)


@pytest.mark.parametrize("cupy_path", OTHER_CUPYS)
def test_doctor_notices_a_cupy_that_cannot_load_nvrtc(project, cupy_path):
    env = cupy_environment(cupy_path)
    project.run("doctor", env=env)
    said = project.run("doctor", "-q", env=env | {"LD_LIBRARY_PATH": ""}, status=1).stdout
    assert "can't load NVRTC" in said and env["LD_LIBRARY_PATH"] in said


def test_the_log_follows_a_header_when_the_folders_change_places(project):
    project.write({"a/w.h": "__device__ void w() { int unused; }", "b/x": ""})
    body = "for folders in ('-Ia', '-Ib'), ('-Ib', '-Ia'):\n"
    body += "    nvrtc('#include <w.h>', *folders, log_stream=sys.stdout)"
    assert same_as_stock(project, body).count("a/w.h(1)") == 2


def test_paths_that_only_the_program_can_follow(project):
    project.write({"inc/v.h": IS_A})
    body = f"{VALUE}os.dup2(os.open('inc', 0), 40); os.dup2(os.open('inc/v.h', 0), 41)\n"
    body += f"for head in '<v.h>', '</proc/self/fd/41>': value(nvrtc('#include ' + head + {KERNEL!r}, '-I/dev/fd/40'))"  # noqa: E501
    assert same_as_stock(project, body) == f"[{A}]\n" * 2
