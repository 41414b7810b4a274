"""Entries that are not ordinary kernels, and other corner cases of store maintenance."""

import pytest
from cupy_programs import python
from support import KERNEL, altered, read_entry, unwrapped


def test_an_entry_of_an_unknown_tool_is_skipped_with_a_word(project):
    project.with_matrix(2)
    project.run("warm")
    path = project.entry_files()[0]
    path.write_bytes(altered(read_entry(path), tool="future").file.read())
    commands = ["list --stale", "prune --stale", "inspect k", "warm --from-store --arch=80"]
    for command in [*commands, "verify --rebuild"]:
        result = project.run(*command.split())
        assert "future, a tool that" in unwrapped(result.stdout + result.stderr), command
    assert path.exists()


def test_list_marks_a_cached_compile_error(project):
    project.run("run", *python("nvrtc(';')\ntry: nvrtc('__global__ void bad() {')\nexcept: pass"))
    listed = {entry["name"]: entry["refused"] for entry in project.json("list")["entries"]}
    assert listed == {"kernel@main": False, "bad@main": True}
    assert project.run("list").stdout.count("[error]") == 1


def test_a_header_with_its_kernels_stem_is_not_taken_for_the_source(project):
    project.write({"k.cuh": "#define V 2"})
    project.run("run", *python(f"raw_module({'#include <k.cuh>' + KERNEL!r}, '-I.')"))
    assert [entry["state"] for entry in project.json("inspect", "k.cuh")["entries"]] == ["fresh"]
    project.write({"k.cuh": "#define V 3"})
    (entry,) = project.json("inspect", "k.cuh")["entries"]
    assert [change["kind"] for change in entry["changes"]] == ["header"]


def test_the_index_shrinks_when_the_store_is_emptied(project):
    project.with_matrix(1)
    project.run("warm")
    index = project.store / "v2/index.sqlite"
    size = index.stat().st_size
    project.sql("UPDATE entries SET defines = hex(zeroblob(500000))")
    project.run("prune", "--all")
    assert index.stat().st_size <= 2 * size


def test_a_number_of_thousands_of_digits_gets_a_message(project):
    project.write({"kcache.toml": f'[[kernel]]\nsource = "k.cu"\ndefines.N = {"9" * 5000}'})
    assert "kcache.toml is not valid TOML" in project.run("warm", status=2).stderr


@pytest.mark.long
def test_a_miss_with_a_nearest_entry_is_not_called_unlike_any(project):
    start = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))
    for flags, value in (((), 1), (("--audit",), 2)):
        source = start + KERNEL.replace("V", str(value))
        said = project.run("run", *flags, *python(f"raw_module({source!r})"), status=None).stderr
    assert "the nearest entry is" in said and "nothing like it" not in said


def test_a_recorded_package_that_is_absent_is_to_be_installed(project):
    header = '{"format": "kcache-recording", "version": 1}\n'
    project.write({"r.jsonl": header + '{"source": ";", "packages": {"absent": "1.0"}}\n'})
    said = project.run("warm", "r.jsonl", "--arch=90", "--strict", status=1).stderr
    assert "install it" in said and "record it again" not in said
