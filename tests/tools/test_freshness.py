import json
import shutil
from pathlib import Path

import pytest
from freshness_cases import CASES, IS_A, IS_B, steps_of
from support import KERNEL, A, B, released, value_in

import kcache


@pytest.mark.parametrize("name", CASES)
def test_case(project, name):
    case = CASES[name]
    kernel = kcache.Kernel("src/k.cu", options=case.options.split())
    with kcache.Cache() as long_lived:
        for value, is_cached in steps_of(case, project.root):
            (checked,) = long_lived.warm(kernel, arch="sm_90", check=True)
            outcome = project.build("src/k.cu", options=kernel.options)
            assert (outcome.error, outcome.status) == (None, "cached" if is_cached else "built")
            assert value_in(outcome.binary) == value
            assert (checked.status == "cached") == is_cached
            assert long_lived.build(kernel, arch="sm_90")[0].key == outcome.key


@pytest.mark.parametrize("release", ["", "0.3.0"])
def test_a_header_beside_a_moved_source_is_found_though_its_old_place_was_tried_before(
    project, release
):
    source = '#if __has_include(<d/v.h>)\n#endif\n#include "v.h"' + KERNEL
    project.write({"inc/d/k.cu": source, "inc/v.h": IS_A, "src/k.cu": source, "src/v.h": IS_B})
    env = released(release) if release else None
    project.run("build", "inc/d/k.cu", "-Iinc", "--arch=90", "--no-cupy-defaults", env=env)
    assert value_in(project.build("src/k.cu", include=["inc"], cupy_defaults=False).binary) == B


def test_moving_the_project_and_the_store_still_hits(project, tmp_path, monkeypatch):
    project.write({"inc/v.h": IS_A, "k.cu": '#include "v.h"\n#include <cuda_fp16.h>' + KERNEL})
    first = project.build(include=["inc"])
    monkeypatch.chdir(project.root.rename(tmp_path / "moved"))
    again = project.build(include=["unrelated", "inc"], store=project.store.rename(tmp_path / "s"))
    assert (again.status, again.key) == ("cached", first.key)


@pytest.mark.parametrize(
    "head", ['#include "{}/v.h"', '#include "v.h"\n#undef V\n#include "{}/v.h"']
)
def test_a_copy_of_the_project_still_follows_an_absolute_include(project, tmp_path, head):
    project.write({"v.h": IS_A, "k.cu": head.format(project.root) + KERNEL})
    project.build()
    copy = shutil.copytree(project.root, tmp_path / "copy")
    project.write({"v.h": IS_B})
    assert value_in(project.build(copy / "k.cu").binary) == B


def test_a_file_is_a_hit_for_the_same_text_as_a_string(project):
    source = '#include "near.h"\n#include "far.h"' + KERNEL
    project.write({"k.cu": source, "near.h": "", "inc/far.h": '#include "v.h"', "inc/v.h": IS_A})
    first = project.build(include=["inc"])
    as_string = project.build(f'#line 1 "/some/where.cu"\n{source}', include=[".", "inc"])
    assert (as_string.status, as_string.key) == ("cached", first.key)


def test_a_string_never_searches_the_working_directory(project):
    project.with_header()
    project.build()
    assert "v.h" in project.build(Path("k.cu").read_text()).error


def test_a_string_is_no_hit_for_a_file_with_another_header_beside_it(project):
    project.with_header(B)
    project.write({"inc/v.h": IS_A})
    assert value_in(project.build(Path("k.cu").read_text(), include=["inc"]).binary) == A
    assert value_in(project.build(include=["inc"]).binary) == B


@pytest.mark.parametrize("option", ["-G", "-lineinfo"])
def test_paths_are_inputs_of_a_debug_build(project, option):
    project.write({"a/k.cu": IS_A + KERNEL, "b/k.cu": IS_A + KERNEL})
    assert project.build("a/k.cu", options=[option]).status == "built"
    other = project.build("b/k.cu", options=[option])
    assert other.status == "built" and b"/b" in other.binary and "moved" in other.reason


def test_in_memory_headers_outrank_files_and_are_inputs(project):
    project.with_header(A)
    project.write({"inc/w.h": IS_B})
    arguments = {"headers": {"v.h": '#include "w.h"'}, "include": ["inc"]}
    assert value_in(project.build(**arguments).binary) == B
    project.write({"inc/w.h": IS_A})
    assert value_in(project.build(**arguments).binary) == A
    assert value_in(project.build(headers={"v.h": IS_B}).binary) == B


@pytest.mark.parametrize(
    "files",
    [
        {"k.cu": "#include <lib/w.h>", "a/lib/w.h": "#include_next <v.h>"},
        {"k.cu": "#include <o.h>", "a/o.h": '#include "d/w.h"', "a/d/w.h": "#include_next <v.h>"},
        {
            "k.cu": "#include <o.h>",
            "a/o.h": '#include "d/p.h"',
            "a/d/p.h": '#include "w.h"',
            "a/d/w.h": "#include_next <v.h>",
        },
    ],
)
def test_a_copy_of_the_project_never_rests_on_the_originals_headers(
    project, tmp_path, monkeypatch, files
):
    project.write(files | {"k.cu": files["k.cu"] + KERNEL, "b/v.h": IS_A})
    assert value_in(project.build(include=["a", "b", "a/lib"]).binary) == A
    monkeypatch.chdir(shutil.copytree(project.root, tmp_path / "copy"))
    Path("b/v.h").write_text(IS_B)
    assert value_in(project.build(include=["a", "b", "a/lib"]).binary) == B


@pytest.mark.parametrize("far", ["far", "../far"])
def test_a_probe_that_cannot_be_explained_ties_the_entry_to_its_include_context(project, far):
    project.write({"k.cu": "#include <v.h>" + KERNEL, f"{far}/v.h": IS_A})
    options = [f"-Xcudafe=--include_directory={Path(far).resolve()}"]
    assert [project.build(options=options).status for _ in range(2)] == ["built", "cached"]
    assert project.build(options=options, include=["more"]).status == "built"
    project.write({f"{far}/v.h": IS_B})
    assert value_in(project.build(options=options).binary) == B


def test_a_pre_include_moves_with_a_project_that_is_reached_through_a_link(project, tmp_path):
    manifest = '[[kernel]]\nsource = "src/k.cu"\narch = "90"\noptions = ["-Iinc", "-include=v.h"]'
    project.write({"kcache.toml": manifest, "src/k.cu": KERNEL, "inc/v.h": IS_A})
    (tmp_path / "link").symlink_to(project.root)
    with kcache.Cache() as cache:
        statuses = [cache.warm(folder)[0].status for folder in (tmp_path / "link", project.root)]
    assert statuses == ["built", "cached"]


@pytest.mark.parametrize("how", ["installed", "editable", "linked"])
def test_an_installed_packages_headers_are_a_toolkits(project, monkeypatch, how):
    project.write({"src/lib/include/v.h": IS_A, "site-packages/lib-1.dist-info/RECORD": "lib/x,,"})
    if how == "linked":
        Path("site-packages/lib").symlink_to("../src/lib")
    else:
        shutil.copytree("src/lib", "site-packages/lib")
    origin = {"dir_info": {"editable": how == "editable"}}
    project.write({"site-packages/lib-1.dist-info/direct_url.json": json.dumps(origin)})
    monkeypatch.syspath_prepend(project.root / "site-packages")
    arguments = {"source": "#include <v.h>" + KERNEL, "include": ["site-packages/lib/include"]}
    project.build(**arguments)
    (entry,) = project.json("inspect", "k")["entries"]
    assert (entry["toolkit_headers"], len(entry["headers"])) == (
        (1, 0) if how == "installed" else (0, 1)
    )
    project.write({"site-packages/lib/include/v.h": IS_B})
    assert value_in(project.build(**arguments).binary) == B


def test_a_toolkit_that_is_upgraded_under_the_service_gives_new_code(project, monkeypatch):
    project.write({"site-packages/lib/v.h": IS_A})
    monkeypatch.syspath_prepend(project.root / "site-packages")
    source, include = "#include <v.h>" + KERNEL, ["site-packages/lib"]
    kernels = [kcache.Kernel(f"{source}// {n}", include=include) for n in range(4)]
    with kcache.Cache() as keeping_it_alive, kcache.Cache() as later:
        keeping_it_alive.build(*kernels, arch="90", jobs=1)
        project.write({"site-packages/lib/v.h": IS_B})
        assert {value_in(o.binary) for o in later.warm(*kernels, arch="90", jobs=1)} == {B}
