import os
import re
import shutil
from pathlib import Path

import bare_nvcc
import pytest
from freshness_cases import CASES, EITHER, IS_A, IS_B, ONCE, steps_of
from support import KERNEL, A, B, value_in

import kcache

pytestmark = [pytest.mark.nvcc, pytest.mark.long]

# gcc and NVRTC differ in these cases, so the expected result comes from bare nvcc.
OTHERWISE = {
    "no extension",
    "known by its path",
    "known by its path below a header",
    "include_next from a repeated folder",
    "line ends that NVRTC can tell",
    "link replaced by a copy",
    "spliced digraph",
}


def build(cache, source="k.cu", **arguments):
    return cache.build(kcache.Kernel(source, backend="nvcc", **arguments), arch="sm_90")[0]


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_case(project, name):
    options = CASES[name].options.split()
    with kcache.Cache() as cache:
        for value, is_cached in steps_of(CASES[name], project.root):
            outcome = build(cache, "src/k.cu", options=options)
            if name in OTHERWISE:
                bare, _ = bare_nvcc.compile_it("src/k.cu", options)
                assert (outcome.binary and value_in(outcome.binary)) == (
                    value_in(bare) if bare else b""
                )
            else:
                assert (outcome.error, outcome.status) == (None, "cached" if is_cached else "built")
                assert value_in(outcome.binary) == value
            assert build(cache, "src/k.cu", options=options).key == outcome.key


def test_equal_headers_are_one_to_pragma_once_only_while_they_are_of_one_age(project):
    head = f'#include "one.h"\n#include "other.h"\n#ifdef TWICE{EITHER}'
    project.write({"k.cu": head + KERNEL, "one.h": ONCE, "other.h": ONCE})
    with kcache.Cache() as cache:
        for age, value in [(1, A), (2, B), (1, A)]:
            os.utime("one.h", (1, 1))
            os.utime("other.h", (age, age))
            assert value_in(bare_nvcc.compile_it("k.cu", [])[0]) == value
            assert value_in(build(cache).binary) == value
    assert project.json("verify", "--rebuild")["rebuilt"] == 2


def test_a_moved_project_hits_and_never_rests_on_the_original(project, tmp_path, monkeypatch):
    project.write({"k.cu": '#include "w.h"' + KERNEL, "w.h": "#include <v.h>", "inc/v.h": IS_A})
    with kcache.Cache() as cache:
        first = build(cache, include=["inc"])
        monkeypatch.chdir(shutil.copytree(project.root, tmp_path / "copy"))
        assert build(cache, include=["unrelated", "inc"]).key == first.key
        Path("inc/v.h").write_text(IS_B)
        assert value_in(build(cache, include=["inc"]).binary) == B


def test_an_absolute_name_that_a_macro_spells(project, tmp_path):
    head = f"#define S(x) #x\n#include S({project.root}/v.h)"
    project.write({"k.cu": head + KERNEL, "v.h": IS_A})
    with kcache.Cache() as cache:
        assert value_in(build(cache).binary) == A
        copy = shutil.copytree(project.root, tmp_path / "copy")
        project.write({"v.h": IS_B})
        assert value_in(build(cache, copy / "k.cu").binary) == B


@pytest.mark.parametrize("way", ["CPATH", "-isystem"])
def test_folders_that_are_not_given_with_I(project, tmp_path, monkeypatch, way):
    early, late = tmp_path / "early", tmp_path / "late"
    project.write({"k.cu": "#include <v.h>" + KERNEL, late / "v.h": IS_A})
    options = [f"-isystem={early},{late}"] if way == "-isystem" else []
    monkeypatch.setenv("CPATH", "" if options else f"{early}:{late}")
    with kcache.Cache() as cache:
        assert [build(cache, options=options).status for _ in range(2)] == ["built", "cached"]
        project.write({early / "v.h": IS_B})  # in a folder that was not there
        assert value_in(build(cache, options=options).binary) == B


def test_a_header_of_the_systems_is_shadowed(project):
    project.write({"k.cu": f"#include <glob.h>\n#ifndef V\n{IS_A}#endif{KERNEL}"})
    with kcache.Cache() as cache:
        assert value_in(build(cache, include=["inc"]).binary) == A
        project.write({"inc/glob.h": IS_B})
        assert value_in(build(cache, include=["inc"]).binary) == B
        # gcc searches its own folders last, wherever they are named.
        assert value_in(build(cache, include=["/usr/include", "inc"]).binary) == B


@pytest.mark.parametrize(
    ("start", "path"),
    [
        ("", "__builtin_FILE()"),
        ("#define JOIN(a, b) a##b", "JOIN(__FI, LE__)"),
        ('#line 1 "named.cu"', "__BASE_FILE__"),
    ],
)
def test_code_that_computes_with_its_path_misses_under_another_name(project, start, path):
    length = "constexpr int length(const char* s) { return *s ? 1 + length(s + 1) : 0; }"
    for name in ("a.cu", "longer.cu"):
        project.write({name: f"{start}\n{length}\n__device__ int v = length({path});"})
        bare, _ = bare_nvcc.compile_it(project.root / name, [], "compute_90")
        built = project.build(name, "compute_90", backend="nvcc", cupy_defaults=False)
        assert re.findall(rb"v = \d+", built.binary) == re.findall(rb"v = \d+", bare) != []
