import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from freshness_cases import IS_A, IS_B
from support import KCACHE, KERNEL, REPOSITORY, A, B, altered, gpus, read_entry, unwrapped, value_in


def last_used(project, key, days_ago):
    project.sql(
        "UPDATE entries SET last_used = ? WHERE key = ?", time.time() - days_ago * 86400, key
    )


def numbered(project, count):
    project.with_matrix(count)
    return [kernel["key"] for kernel in project.json("warm")["kernels"]]


def test_inspect_shows_a_header_edit_as_a_diff(project):
    project.with_header(A)
    key = project.build().key
    project.with_header(B)
    for subject in ("k.cu", "k", key[:6]):
        (entry,) = project.json("inspect", subject)["entries"]
        assert (entry["key"], entry["state"]) == (key, "stale")
        assert [(c["input"], c["change"]) for c in entry["changes"]] == [("v.h", "changed")]
    assert f"-#define V {A}\n    +#define V {B}" in project.run("inspect", "k.cu").stdout


def test_inspect_compares_an_edited_file_with_its_latest_build(project):
    for version in (1, 2):
        project.write({"k.cu": f"#define V {version}{KERNEL}"})
        key = project.build().key
    project.write({"k.cu": f"#define V 3{KERNEL}"})
    (entry,) = project.json("inspect", "k.cu")["entries"]
    assert entry["key"] == key and "-#define V 2\n+#define V 3" in entry["changes"][0]["diff"]


def test_inspect_names_a_shadowing_file_an_option_and_a_target(project):
    project.write({"k.cu": "#include <v.h>" + KERNEL, "b/v.h": IS_A, "a/x": ""})
    project.build(include=["a", "b"], defines={"N": 1})
    asked = project.json("inspect", "k.cu", "-DN=2", "--arch=80")["misses"][0]["reason"]
    assert asked == "target sm_80 is not built, only sm_90; option -DN=2 was -DN=1"
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "90"\ninclude = "b"'})
    project.write({"a/v.h": IS_B})
    shown = project.run("inspect", "k.cu").stdout
    assert "header a/v.h shadows b/v.h" in shown and "option -DN=1 removed" in shown


def test_inspect_describes_headers_and_kernels(project):
    body = """#include "outer.h"
        template <typename T> __global__ void spills(T* x, int n) {
            __shared__ T tile[100];
            T v[64];
            for (int i = 0; i < 64; i++) v[i] = x[i * n];
            tile[n] = v[0];
            __syncthreads();
            for (int i = 0; i < 64; i++) x[i] = v[i] * v[63 - i] + tile[i];
        }"""
    project.write(
        {"k.cu": body, "outer.h": '#include "d/inner.h"', "d/inner.h": "#include <cuda_fp16.h>"}
    )
    built = project.build(name_expressions=["spills<float>"], options=["--maxrregcount=32"])
    (entry,) = project.json("inspect", "k", "-o", "out")["entries"]
    assert [(Path(h["path"]).name, h["depth"]) for h in entry["headers"]] == [
        ("outer.h", 0),
        ("inner.h", 1),
    ]
    (kernel,) = entry["kernels"]
    assert (kernel["name"], kernel["registers"], kernel["shared_bytes"]) == (
        "spills<float>",
        32,
        400,
    )
    assert (
        kernel["spill_store_bytes"] > 0
        and kernel["stack_bytes"] > 0
        and entry["toolkit_headers"] > 0
    )
    assert Path("out").read_bytes() == built.binary
    assert project.run("inspect", "k", "--source").stdout == body


def test_state_is_judged_where_the_entry_was_last_used(project, tmp_path):
    project.with_header()
    project.build()
    copy = shutil.copytree(project.root, tmp_path / "copy")
    project.build(copy / "k.cu")
    project.with_header(B)
    assert project.json("inspect", "k")["entries"][0]["state"] == "fresh"
    shutil.rmtree(copy)
    assert project.json("inspect", "k")["entries"][0]["state"] == "unknown"
    assert project.json("prune", "--stale")["removed"] == 0


def test_list_filters_sorts_and_fits(project):
    odd = "[bold]'%_\x1b[31m" + "long" * 30
    project.build(f"#define V 1{KERNEL}", name=odd)
    project.build("__device__ int big[999] = {1};\n", "compute_90a", name="alpha")
    project.with_header()
    project.build()

    def names(*arguments):
        return [entry["name"] for entry in project.json("list", *arguments)["entries"]]

    assert names() == ["k", "alpha", odd] and names("--sort=name", "--limit=2") == [odd, "alpha"]
    assert names("a*") == names("LPH") == names("--arch=compute_90a") == ["alpha"]
    assert names("'%_") == [odd]
    project.with_header(B)
    assert names("--stale") == ["k"]
    table = project.run("list").stdout
    assert max(map(len, table.splitlines())) <= 80 and "[bold]" in table and "\x1b" not in table
    assert table.splitlines()[-1].startswith("3 entries, ")


@pytest.mark.long
def test_rows_come_in_pages_without_gaps(project):
    keys = numbered(project, 70)  # the first page has 64
    project.sql("UPDATE entries SET last_used = 1")
    listed = project.json("list", "--sort=used")["entries"]
    assert sorted(entry["key"] for entry in listed) == sorted(keys)
    assert len(project.json("list", "--limit=66")["entries"]) == 66


def test_a_closed_pipe_ends_list_quietly(project):
    numbered(project, 1)
    reading, writing = os.pipe()
    os.close(reading)
    assert project.run("list", stdout=writing).stderr == ""


def test_prune_by_size_goes_by_recorded_use(project):
    keys = numbered(project, 4)
    for days, key in enumerate(keys):
        last_used(project, key, days + 1)
    project.build(defines={"V": 3})
    size = sum(path.stat().st_size for path in project.entry_files())
    rehearsed = project.json("prune", f"--max-size={size // 2 + 99}B", "--dry-run")
    assert project.keys() == set(keys)
    result = project.json("prune", f"--max-size={size // 2 + 99}B")
    assert project.keys() == {keys[0], keys[3]}
    assert result | {"dry_run": True} == rehearsed
    assert (result["removed"], result["freed_bytes"] + result["remaining_bytes"]) == (2, size)


def test_prune_by_age_and_staleness(project):
    project.with_header(A)
    stale = project.build().key
    project.with_header(B)
    old, fresh = project.build(arch="80").key, project.build().key
    last_used(project, old, 31)
    project.run("prune", "--older-than=30d")
    assert project.keys() == {stale, fresh}
    project.run("prune", "--stale")
    assert project.keys() == {fresh}


def test_prune_in_a_bare_environment_is_silent_and_applies_the_configured_size(project):
    numbered(project, 2)
    env = {"KCACHE_DIR": str(project.store), "KCACHE_MAX_SIZE": "1K"}
    env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    result = subprocess.run([*KCACHE, "prune", "--quiet"], env=env, cwd="/", capture_output=True)
    assert (result.returncode, result.stdout, result.stderr, project.keys()) == (0, b"", b"", set())


def test_a_pin_protects_its_latest_set_even_without_the_index(project):
    name = "../release 1/2"
    project.with_header(A)
    project.run("warm", "--pin", name)
    project.with_header(B)
    (kernel,) = project.json("warm", "--pin", name)["kernels"]
    project.write({"v.h": "#error"})
    assert "left as it was" in project.run("warm", "--pin", name, status=1).stderr
    (project.store / "v2/index.sqlite").unlink()
    project.run("prune", "--max-size=0", "--older-than=0", "--stale")
    assert project.keys() == {kernel["key"]}
    assert "did you mean" in project.run("prune", "--unpin", name[:-1], status=2).stderr
    project.run("prune", "--unpin", name, "--max-size=0")
    assert project.keys() == set()


def test_prune_all_releases_pins(project):
    project.with_header()
    project.run("warm", "--pin=live")
    assert project.json("prune", "--all")["removed"] == 1
    assert project.json("stats")["pins"] == {}


def test_verify_compares_the_index_in_both_directions(project):
    keys = numbered(project, 4)
    project.run("list")
    next(path for path in project.entry_files() if path.name == keys[0]).unlink()
    project.sql("DELETE FROM entries WHERE key = ?", keys[1])
    project.sql("UPDATE entries SET name = 'x' WHERE key = ?", keys[2])
    assert {p["key"] for p in project.json("verify", status=1)["problems"]} == set(keys[:3])
    assert project.json("verify", "--repair")["repaired"] == 3
    assert project.json("verify")["checked"] == 3


@pytest.mark.short
def test_rebuild_uses_the_stored_inputs_and_finds_wrong_code(project):
    project.write({"k.cu": '#include "v.h"\n#include <cuda_fp16.h>' + KERNEL, "v.h": IS_A})
    right = project.build()
    os.unlink("v.h")
    assert project.json("verify", "--rebuild")["rebuilt"] == 1
    (path,) = project.entry_files()
    wrong = right.binary.replace(A.to_bytes(4, "little"), B.to_bytes(4, "little"))
    path.write_bytes(altered(read_entry(path), wrong).file.read())
    project.run("verify")
    assert project.json("verify", "--rebuild", status=1)["problems"][0]["key"] == right.key
    project.run("verify", "--rebuild", "--repair")
    assert value_in(read_entry(path).binary) == A


def test_verify_says_what_it_could_not_check(project):
    numbered(project, 1)
    result = project.run("verify", "--load", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "1 entry not loaded: there is no GPU here" in result.stdout


def test_stats_count_hits_and_misses_by_reason(project):
    for value in (A, A, B, A):
        project.with_header(value)
        project.build()
    stats = project.json("stats")
    assert (stats["hits"], stats["misses_by_reason"]) == (2, {"new": 1, "header": 1})
    assert stats["entries_by_target"] == {"sm_90": 2} and stats["seconds_saved"] > 0


@pytest.mark.long
def test_doctor_gives_origins_and_remedies(project):
    shown = unwrapped(project.run("doctor", env={"KCACHE_MAX_SIZE": "1G"}).stdout)
    assert "max_size 1.0 GiB (KCACHE_MAX_SIZE)" in shown and "ok NVRTC NVRTC 1" in shown
    checks = project.json("doctor", env={"KCACHE_LAYERS": "absent"}, status=1)["checks"]
    assert [(c["subject"], bool(c["remedy"])) for c in checks if c["status"] == "fault"] == [
        ("layer", True)
    ]


def test_debug_logging_traces_lookups(project):
    numbered(project, 1)
    assert "debug: k: hit" in project.run("warm", env={"KCACHE_LOG": "debug"}).stderr


def test_a_newer_format_and_schema_are_left_alone(project):
    numbered(project, 2)
    (newer := project.store / "v3/entries").mkdir(parents=True)
    project.sql("PRAGMA user_version = 99")
    before = (project.store / "v2/index.sqlite").read_bytes()
    assert project.json("warm")["cached"] == project.json("prune", "--all")["removed"] == 2
    assert newer.exists() and (project.store / "v2/index.sqlite").read_bytes() == before


def test_a_group_writable_store_stays_so(project):
    project.store.mkdir()
    project.store.chmod(0o2775)
    project.with_header()
    project.run("warm", "--pin=p", umask=0o022)
    assert all(
        path.stat().st_mode & 0o020
        for path in [*project.store.glob("v?"), *project.store.glob("v?/**/*")]
    )


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_are_current(project, shell):
    script = project.run(env={"_KCACHE_COMPLETE": f"source_{shell}"}).stdout
    name = "_kcache" if shell == "zsh" else f"kcache.{shell}"
    assert (REPOSITORY / "completions" / name).read_text() == script, "run completions/generate"


@pytest.mark.short
def test_completion_of_keys_names_and_targets(project):
    key = project.build(f"#define V 1{KERNEL}", name="stencil").key

    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1}
        return project.run(env={"_KCACHE_COMPLETE": "complete_bash", **words}).stdout.split()

    assert complete("kcache inspect sten") == ["stencil"]
    assert complete(f"kcache inspect {key[:3]}") == [key[:12]]
    assert complete("kcache warm --arch sm_80,sm_9") == ["sm_80,sm_90", "sm_80,sm_90a"]
    assert complete("kcache warm --arch H1") == ["H100"]
    assert complete("kcache list --client tr") == complete("kcache prune --client t") == ["triton"]


def test_inspect_beside_a_binary_of_the_same_name_and_never_over_the_source(project):
    project.with_header()
    project.build()
    project.run("inspect", "k", "-o", "./k")
    assert project.json("inspect", "k")["entries"][0]["state"] == "fresh"
    project.run("inspect", "k.cu", "-o", "k.cu", status=2)


def test_variants_of_a_matrix_are_told_apart_and_a_lost_one_is_missing(project):
    project.with_matrix(2)
    project.run("warm", "--pin=p")
    assert "k V=0" in project.run("list").stdout
    project.entry_files()[0].unlink()
    assert project.json("verify", "--repair", status=1)["short_pins"] == {"p": 1}
    assert project.json("warm", "--check", status=1)["missing"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--option=-std=c++14", "-Iinc", "-DN"),
        ("--no-cupy-defaults", "--option=-default-device"),
    ],
)
def test_inspect_calls_no_build_missing_that_would_hit(project, flags):
    project.with_header()
    project.run("build", "k.cu", "--arch=90", *flags)
    again = [flag for flag in flags if flag.startswith(("-I", "-D"))]
    assert project.json("inspect", "k.cu", "--arch=90", *again)["misses"] == []


def test_rebuild_takes_no_made_up_name_for_damage(project):
    source = "namespace { __device__ int n; template <int N> __global__ void k() { n += N; } }"
    for emit in ("cubin", "ptx", "ltoir"):
        project.build(source, emit=emit, name_expressions=["k<1>", "k<2>"])
    result = project.json("verify", "--rebuild")
    assert result["rebuilt"] >= 2 and result["rebuilt"] + sum(result["unchecked"].values()) == 3


@pytest.mark.gpu
def test_inspect_with_the_native_target_shows_only_this_gpus_entry(project):
    project.with_header()
    here = f"sm_{gpus()[0].capability}"
    project.run("build", "k.cu", "--arch", f"{here},{'sm_80' if here != 'sm_80' else 90}")
    assert [x["arch"] for x in project.json("inspect", "k", "--arch=native")["entries"]] == [here]
