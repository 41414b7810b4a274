"""Speculative compiles build kernels before the program asks, and change nothing else."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cupy_programs import PRELUDE, python
from freshness_cases import IS_A, IS_B
from support import (
    ENDLESS,
    KERNEL,
    counts,
    cpu_ticks,
    read_entry,
    records_in,
    wait_until,
    write_records,
)

from kcache.service import capacity
from kcache.util.processes import StarvationMonitor

pytestmark = pytest.mark.skipif(
    capacity.workers(len(os.sched_getaffinity(0))) < 2, reason="needs a second core"
)

# This program compiles each line that it is sent, so a test controls its requests and their timing.
PROGRAM = PRELUDE + """
import json
for line in sys.stdin:
    source, arch, *options = json.loads(line)
    compiler.compile_using_nvrtc(source, ("-Iinc", *options), arch=arch)
    print(flush=True)
"""  # fmt: skip
SOURCES = [f'#include "v.h"{KERNEL.replace("void k", f"void {name}")}' for name in "ecadb"]


class Program:
    def __init__(self, project, *flags, arch="90", **env):
        project.write({"app.py": PROGRAM})
        command = ["run", *flags, "--", sys.executable, "app.py"]
        self.process, self._arch = project.start(*command, stdin=subprocess.PIPE, env=env), arch

    def ask(self, *sources, options=()):
        for source in sources:
            print(json.dumps([source, self._arch, *options]), file=self.process.stdin, flush=True)
            assert self.process.stdout.readline() == "\n", self.process.stderr.read()
        return self

    def end(self):
        assert self.process.communicate(timeout=60) == ("", "") and not self.process.returncode


@pytest.fixture(autouse=True)
def a_header(project):
    project.write({"inc/v.h": IS_A})


def entries(project):
    found = (read_entry(path) for path in project.entry_files())
    return sorted(found, key=lambda entry: entry.built.time)


def wait_for_entries(project, number):
    wait_until(lambda: len(project.entry_files()) >= number)


def write_recording(sources):
    options = ["--device-as-default-execution-space"]
    lines = [{"options": options, "include": ["./inc"], "source": source} for source in sources]
    write_records("r.jsonl", lines)


def accounts(project, store):
    stats = project.json("stats", "--cache-dir", store)
    misses = project.json("inspect", "--misses", "--cache-dir", store)["misses"]
    return stats["hits"], stats["misses_by_reason"], [(m["name"], m["count"]) for m in misses]


@pytest.mark.short
@pytest.mark.long
def test_a_recording_is_built_before_the_program_asks_and_counts_as_without(project):
    write_recording(SOURCES)
    asked = [*SOURCES[:3], SOURCES[0]]
    program = Program(project, "--warm=r.jsonl", "--record=with.jsonl", "-q", KCACHE_ARCH=90)
    wait_for_entries(project, 5)
    program.ask(*asked).end()
    flags = ("--warm=r.jsonl", "--record=without.jsonl", "-q", "--cache-dir=plain")
    Program(project, *flags, KCACHE_LOOK_AHEAD="false").ask(*asked).end()

    assert accounts(project, project.store) == accounts(project, "plain")
    assert Path("with.jsonl").read_text() == Path("without.jsonl").read_text()
    assert "3 used of 5 built ahead" in project.run("stats").stdout
    assert project.json("list", "--cache-dir=plain")["total_entries"] == 3
    assert project.json("verify", "--rebuild")["rebuilt"] == 5
    project.run("prune", "--all")
    assert not list(project.store.glob("v1/guessed/*"))


def test_an_audit_still_lists_what_was_compiled_speculatively(project):
    write_recording(SOURCES)
    program = Program(project, "--audit", "--warm=r.jsonl", KCACHE_ARCH=90)
    wait_for_entries(project, 5)
    assert "2 kernels missed" in program.ask(*SOURCES[:2]).process.communicate()[1]


@pytest.mark.long
def test_the_nearest_manifests_recordings_are_warmed_and_looked_ahead_from(project):
    write_recording(SOURCES)
    project.write({"kcache.toml": 'recordings = ["r.jsonl"]\n[defaults]\narch = "80"'})
    assert counts(project.json("warm", "--cache-dir=other")) == (5, 0, 0)
    program = Program(project).ask(SOURCES[0])
    wait_for_entries(project, 5)
    program.end()
    assert {entry.arch for entry in entries(project)} == {"sm_90"}
    project.write({"kcache.toml": 'recordings = ["gone.jsonl"]'})
    assert "gone.jsonl" in project.run("warm", status=2).stderr
    Program(project).ask(IS_B + KERNEL).end()
    project.run("run", "--warm=gone.jsonl", "--", "true", status=2)


@pytest.fixture
def two_cores():
    """Leave one core for speculative compiles, so that they end in the order that they start."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize("change", ["target", "header", "compiler", "killed"])
@pytest.mark.long
def test_the_store_remembers_the_rest_of_a_program_in_order(project, other_nvrtc, change):
    first = Program(project).ask(*SOURCES)
    if change == "killed":
        first.process.kill()
        first.process.communicate()
    else:
        first.end()
    project.build(IS_A + KERNEL)  # which is no part of that program
    if change == "header":
        project.write({"inc/v.h": IS_B})
    arch = "90" if change in ("header", "compiler") else "80"
    program = Program(project, arch=arch, **(other_nvrtc if change == "compiler" else {}))
    program.ask(SOURCES[0])
    wait_for_entries(project, 11)
    program.ask(*SOURCES[1:]).end()
    speculative = [entry.name[0] for entry in entries(project) if entry.built.speculative]
    assert sorted(speculative) == list("abcd") and len(project.entry_files()) == 11
    assert speculative == list("cadb")
    assert project.json("stats")["guesses_used"] == 4


@pytest.mark.usefixtures("two_cores")
def test_a_recording_is_built_in_the_order_of_its_program(project):
    Program(project, "--record=r.jsonl", "-q", "--cache-dir=first").ask(*SOURCES).end()
    assert [each["name"][0] for each in records_in("r.jsonl") if "name" in each] == list("abcde")
    program = Program(project, "--warm=r.jsonl", KCACHE_ARCH=90)
    wait_for_entries(project, 5)
    program.end()
    assert [entry.name[0] for entry in entries(project)] == list("ecadb")


@pytest.mark.long
@pytest.mark.parametrize("layer", ["", "shipped"], ids=["store", "layer"])
def test_a_release_for_another_gpu_predicts_the_rest_of_the_program(project, layer):
    write_recording(SOURCES)
    project.run("warm", "r.jsonl", "--arch=80", "--pin=v1", "--cache-dir=ci")
    project.run("export", "v1.kcache", "--pin=v1", "--cache-dir=ci")
    project.run("import", "v1.kcache", "--pin=v1", "--cache-dir", layer or project.store)
    shipped = len(project.entry_files())
    program = Program(project, KCACHE_LAYERS=layer, KCACHE_LOG="error").ask(SOURCES[0])
    wait_for_entries(project, shipped + 5)
    program.ask(*SOURCES[1:]).end()
    assert project.json("stats")["guesses_used"] == 4


@pytest.mark.long
def test_each_edit_of_a_header_starts_the_rest_again(project):
    program = Program(project).ask(*SOURCES)
    for edits, value in enumerate([1, 2], 1):
        time.sleep(1.1)  # the service brings the index up to date at most once a second
        project.write({"inc/v.h": f"#define V {value}"})
        program.ask(SOURCES[0])
        wait_for_entries(project, 5 + 5 * edits)
    program.end()
    # What an earlier run compiled speculatively counts as a hit.
    Program(project, "--audit", "-q").ask(*SOURCES).end()


@pytest.mark.long
def test_the_rest_is_fetched_if_the_remote_has_it(project, tmp_path):
    pytest.importorskip("obstore")
    remote = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    Program(project, "--cache-dir=far", arch="80").ask(*SOURCES).end()
    project.run("push", "--cache-dir=far", env=remote)
    Program(project).ask(*SOURCES).end()
    program = Program(project, arch="80", **remote).ask(SOURCES[0])
    wait_for_entries(project, 10)
    program.end()
    assert not any(entry.built.speculative for entry in entries(project))


def test_with_an_empty_store_the_compiler_is_loaded_before_the_first_miss(project):
    program = Program(project)
    loaded = wait_until(project.hosts)
    program.ask(SOURCES[0])
    assert project.hosts() == loaded
    program.end()


@pytest.mark.long
def test_a_compiler_that_was_loaded_early_ends_with_a_program_that_compiles_nothing(project):
    program = Program(project)
    wait_until(project.hosts)
    program.end()
    wait_until(lambda: not project.own_processes(), 10)
    assert not project.store.exists()


def test_closing_the_cache_stops_a_compiler_that_was_loaded_early(project):
    body = "import kcache; c = kcache.Cache(); c.install(); input(); c.close(); print(); input()"
    command = ("-u", *python(body)[2:])
    process = project.start(*command, program=[sys.executable], stdin=subprocess.PIPE)
    wait_until(project.hosts)
    print(file=process.stdin, flush=True)
    process.stdout.readline()
    assert not project.hosts()
    process.communicate("\n")


def test_a_umask_that_is_set_after_the_import_gets_a_new_service_in_place_of_the_first(project):
    body = f"input(); os.umask(0o077); nvrtc({IS_A + KERNEL!r}); print(flush=True); input()"
    process = project.start("run", *python(body), stdin=subprocess.PIPE)
    (early,) = wait_until(project.hosts)
    print(file=process.stdin, flush=True)
    process.stdout.readline()
    assert len(project.hosts()) == 1 and early not in project.hosts()
    assert [path.stat().st_mode & 0o777 for path in project.entry_files()] == [0o600]
    process.communicate("\n")


def test_a_program_that_becomes_another_user_still_shares_a_service_with_its_children(project):
    child = PRELUDE + f"nvrtc({IS_B + KERNEL!r}); print(flush=True); input()"
    body = f"""
import subprocess
from kcache.util import processes
answers, real = [False], processes.is_own_user  # as the early service seems after a setuid
processes.is_own_user = lambda channel: answers.pop() if answers else real(channel)
os.umask(0o077)
nvrtc({IS_A + KERNEL!r})
subprocess.run([sys.executable, "-c", {child!r}])
"""
    process = project.start("run", *python(body), stdin=subprocess.PIPE)
    process.stdout.readline()
    assert len(project.services()) == 2  # the early one, and one for both processes
    process.communicate("\n")


def test_a_program_that_adopts_orphans_gets_no_service_before_it_misses(project):
    subreaper = "import ctypes; ctypes.CDLL(None).prctl(36, 1)\n" + PRELUDE
    body = "try: os.waitpid(-1, os.WNOHANG)\nexcept ChildProcessError: print('no child')"
    assert project.run("run", *python(body, subreaper)).stdout == "no child\n"


@pytest.mark.long
@pytest.mark.parametrize("why", ["frozen", "all hit"])
def test_nothing_is_compiled_speculatively(project, why):
    Program(project).ask(*SOURCES[:2]).end()
    write_recording(SOURCES if why == "frozen" else SOURCES[:2])
    project.write({"kcache.toml": 'recordings = ["r.jsonl"]'})
    flags = ["--frozen", "--warm=r.jsonl"] if why == "frozen" else []
    program = Program(project, *flags, KCACHE_ARCH=90).ask(*SOURCES[:2])
    assert not project.own_processes()
    program.end()
    assert len(project.entry_files()) == 2


def test_speculative_compiles_never_delay_a_request_and_end_with_the_program(project):
    project.write({"inc/endless.cu": ENDLESS})
    write_recording([f'#include "endless.cu"\n// {number}' for number in range(40)])
    program = Program(project, "--warm=r.jsonl", KCACHE_ARCH=90)
    wait_until(lambda: any(cpu_ticks(pid) > 10 for pid in project.workers()))
    speculating = project.workers()
    assert len(speculating) < len(os.sched_getaffinity(0))
    assert all(os.getpriority(os.PRIO_PROCESS, pid) > os.nice(0) for pid in speculating)
    program.ask(SOURCES[0])
    assert [os.getpriority(os.PRIO_PROCESS, p) for p in project.workers()].count(os.nice(0)) == 1
    program.process.kill()
    program.process.communicate()
    wait_until(lambda: not project.own_processes(), 10)
    assert not list(project.store.glob("v1/locks/*"))


@pytest.mark.long
def test_look_ahead_pauses_after_unpredicted_misses_and_resumes_at_a_predicted_one(project):
    listed = [f"#define V {number}{KERNEL}" for number in range(3000)]
    write_recording(listed)
    program = Program(project, "--warm=r.jsonl", KCACHE_ARCH=90).ask(*SOURCES[:3])

    def is_still():
        before = len(project.entry_files())
        time.sleep(0.7)
        return len(project.entry_files()) == before and before

    built = wait_until(is_still, 20)
    assert built < 2000
    program.ask(listed[-1])
    wait_for_entries(project, built + 10)
    program.end()


def test_a_process_that_is_kept_from_its_core_is_noticed():
    def spinner(niceness):
        def prepare():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            os.nice(niceness)

        return subprocess.Popen(["sh", "-c", "while :; do :; done"], preexec_fn=prepare)

    processes = [spinner(10), spinner(0), subprocess.Popen(["sleep", "60"])]
    try:
        starved, _, sleeping = (StarvationMonitor(process.pid) for process in processes)
        wait_until(lambda: starved.is_starved(matters=True), 10)
        for _ in range(10):
            time.sleep(0.05)
            assert not sleeping.is_starved(matters=True) and not starved.is_starved(matters=False)
    finally:
        for process in processes:
            process.kill()
            process.wait()
