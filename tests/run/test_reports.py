"""What `run` and `stats` tell an operator: warnings, reports, allowances and metrics."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, obey_permissions, unwrapped


def compiling(*names, then="", arch="90"):
    sources = [f"#define V 1{KERNEL.replace('void k', f'void {name}')}" for name in names]
    return python(f"for s in {sources!r}: compiler.compile_using_nvrtc(s, arch={arch!r})\n{then}")


BYPASS = "nvrtc('__global__ void odd() {}', '--fdevice-syntax-only')"


@pytest.mark.parametrize("fault", ["absent", "empty", "unreadable"])
def test_a_layer_that_is_not_there_is_named_once(project, fault):
    project.write({"layer/v2/entries/x" if fault == "unreadable" else "layer/x": ""})
    if fault == "unreadable":
        Path("layer/v2/entries").chmod(0)
    layer = "not-mounted" if fault == "absent" else "layer"
    how = {"env": {"KCACHE_LAYERS": f"{layer}:{layer}"}, "preexec_fn": obey_permissions}
    for flags in ((), ("--report=r.json",)):
        result = project.run("run", *flags, "--", "echo", "ran", **how)
        assert result.stdout == "ran\n" and result.stderr.count(f"{project.root}/{layer} ") == 1
    assert project.run("run", "--strict", "--", "echo", "ran", status=1, **how).stdout == ""
    if fault == "absent":
        assert layer in project.run("doctor", "-q", status=1, **how).stdout


@pytest.mark.long
@pytest.mark.parametrize("difference", ["GPU", "compiler"])
def test_a_layer_for_another_gpu_or_compiler_is_named_beside_ours(project, other_nvrtc, difference):
    built = compiling("a", "b", arch="80" if difference == "GPU" else "90")
    project.run(
        "run", "--cache-dir=layer", *built, env=other_nvrtc if difference == "compiler" else {}
    )
    layered = {"env": {"KCACHE_LAYERS": "layer"}}
    (warning,) = project.run("run", *compiling("a", "b"), **layered).stderr.splitlines()
    has, needs = warning.split(", but ")
    theirs, ours = (
        project.json("inspect", "a", f"--cache-dir={store}")["entries"][0]
        for store in ("layer", project.store)
    )
    field = "arch" if difference == "GPU" else "compiler"
    assert theirs[field] in has and ours[field] in needs
    strict = ("run", "--strict", "--cache-dir=other")
    project.run(*strict, *compiling("c"), **layered)
    project.run(*strict, "--allow=b", *compiling("b"), **layered)
    project.run("run", "--strict", "--cache-dir=third", *compiling("a"), status=1, **layered)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_strangers_open_store_is_only_warned_of(project):
    project.store.mkdir()
    for owner, mode, warns in ((0, 0o777, False), (61002, 0o775, False), (61002, 0o777, True)):
        os.chown(project.store, owner, owner)
        project.store.chmod(mode)
        assert ("anyone can write" in project.run("run", "--strict", "--", "true").stderr) == warns
    assert "anyone can write" in project.run("doctor", "-q").stderr


def test_a_report_sums_up_the_run(project):
    project.run("run", "--cache-dir=layer", *compiling("a"))
    app = compiling("a", "b", "b", then=BYPASS)
    project.run("run", "--report=r.json", *app, env={"KCACHE_LAYERS": "layer"})
    report = json.loads(Path("r.json").read_text())
    assert report["clients"] == {"cupy": {"hits": 2, "misses": 1, "bypassed": 1}}
    assert (report["hits"], report["misses"], report["bypassed"]) == (2, 1, 1)
    assert report["hits_by_origin"] == {"layer": 1, "store": 1}
    assert report["missed"][0] == {"name": "b@main", "client": "cupy", "reason": "new"}
    assert report["missed"][1]["name"] == "odd@main"
    assert 0 < report["compile_seconds"] <= report["seconds_saved"]
    said = project.run("run", "--report=no/such/folder", "--", "echo", "ran", status=2)
    assert "can't write the report" in said.stderr and not said.stdout


def test_a_report_is_written_when_a_signal_ends_the_program(project):
    app = compiling("a", then="print(flush=True); input()")
    running = project.start("run", "--report=r.json", *app, stdin=subprocess.PIPE)
    running.stdout.readline()
    running.terminate()
    assert running.wait() == -signal.SIGTERM
    running.communicate()
    report = json.loads(Path("r.json").read_text())
    assert (report["misses"], report["status"]) == (1, -signal.SIGTERM)


@pytest.mark.long
@pytest.mark.parametrize(
    ("allowed", "status"),
    [(["fill_*", "odd"], 0), (["cupy"], 0), (["fill_*"], 1), (["fill", "odd"], 1)],
)
def test_allowed_kernels_may_miss_in_an_audit(project, allowed, status):
    flags = [f"--allow={pattern}" for pattern in allowed]
    result = project.run(
        "run", "--audit", "--strict", *flags, *compiling("fill_a", then=BYPASS), status=status
    )
    assert "fill_a" in result.stderr and "no kernel was missing" not in result.stderr


def test_an_allowance_with_no_check_is_warned_of(project):
    assert "no effect" in project.run("run", "--allow=x", "--", "true").stderr


def test_prometheus_reads_the_statistics_and_reset_zeroes_the_counts(project):
    from prometheus_client.parser import text_string_to_metric_families

    store = {"env": {"KCACHE_DIR": f'{project.root}/a "store"\\\n'}}
    project.run("run", *compiling("a", "a", then=BYPASS), **store)

    def samples():
        families = text_string_to_metric_families(
            project.run("stats", "--prometheus", **store).stdout
        )
        found = [sample for family in families for sample in family.samples]
        assert {sample.labels.pop("store") for sample in found} == {store["env"]["KCACHE_DIR"]}
        return {(sample.name, *sample.labels.values()): sample.value for sample in found}

    before = samples()
    assert before["kcache_entries",] == before["kcache_hits_total", "cupy", "store"] == 1
    assert before["kcache_misses_total", "cupy", "new"] == 1
    assert before["kcache_bypasses_total", "cupy", "options"] == 1
    assert before["kcache_size_bytes",] == project.json("list", **store)["total_bytes"]
    after = project.json("stats", "--reset", **store)
    assert (after["hits"], after["misses"], after["bypassed"], after["entries"]) == (0, 0, {}, 1)
    assert not [name for name, *_ in samples() if name.endswith("_total")]


@pytest.mark.parametrize(
    "program",
    [
        python("source = open('k.cu').read(); os.chdir('/'); nvrtc('#define N 1\\n' + source)"),
        python(
            "source = pathlib.Path('k.cu').read_bytes()\n"
            "_, program = nvrtc.nvrtcCreateProgram(source, b'a', 0, [], [])\n"
            "nvrtc.nvrtcCompileProgram(program, 1, [b'-arch=sm_90'])",
            prelude="import pathlib; from cuda.bindings import nvrtc\n",
        ),
    ],
    ids=["CuPy", "the C library"],
)
def test_a_recording_knows_the_file_that_a_source_was_read_from(project, program):
    project.write({"k.cu": f"#define V 1{KERNEL}".replace("\n", "\r\n"), "other.cu": KERNEL})
    project.run("run", "--record=r.jsonl", "--strict", *program)
    project.write({"other.cu": "// edited"})
    project.run("warm", "r.jsonl", "--arch=90", "--check")
    project.write({"k.cu": f"#define V 2{KERNEL}"})
    said = project.run("warm", "r.jsonl", "--arch=90", "--check", status=1).stderr
    assert "k.cu changed" in unwrapped(said)


@pytest.mark.long
@pytest.mark.parametrize("part", ["v2/entries/*", "v2/entries/*/*/*"])
def test_a_layer_that_is_unreadable_further_down_fails_a_strict_run(project, part):
    project.run("run", "--cache-dir=layer", *compiling("a"))
    next(Path("layer").glob(part)).chmod(0)
    how = {"env": {"KCACHE_LAYERS": "layer"}, "preexec_fn": obey_permissions}
    said = project.run("run", "--strict", *compiling("a"), status=1, **how).stderr
    assert said.count("kcache: warning") == 1 and f"{project.root}/layer" in said
    assert "can't be read" in project.run("doctor", "-q", status=1, **how).stdout


def test_a_report_that_cannot_be_written_leaves_a_failing_command_its_status(project):
    for status in (0, 7):
        result = project.run(
            "run", "--report=/dev/full", "--", "sh", "-c", f"exit {status}", status=status or 1
        )
        assert "can't write the report /dev/full" in result.stderr
