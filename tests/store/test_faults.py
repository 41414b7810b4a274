"""Faults that users of kernel caches meet, against real stores and real processes."""

import errno
import fcntl
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import pytest
from freshness_cases import IS_A, IS_B
from services import service_in_this_process
from support import (
    ENDLESS,
    KERNEL,
    KILLED_AT_CALL,
    A,
    B,
    counts,
    cpu_ticks,
    finish,
    is_running,
    jobs_of,
    obey_permissions,
    value_in,
    wait_until,
)

import kcache
from kcache.ipc.messages import CompileOptions
from kcache.util import locks

BUILD = ("build", "k.cu", "--arch=90")
DAMAGE = {
    "truncated": lambda path, data: path.write_bytes(data[: len(data) // 2]),
    "zeroed": lambda path, data: path.write_bytes(bytes(len(data))),
    "flipped": lambda path, data: path.write_bytes(
        data[:20] + bytes([data[20] ^ 0x44]) + data[21:]
    ),
    "deleted": lambda path, data: path.unlink(),
}


@pytest.mark.long
def test_sixteen_processes_compile_once(project):
    project.with_header()
    processes = [project.start(*BUILD, "--json") for _ in range(16)]
    results = [json.loads(finish(process).stdout) for process in processes]
    assert sum(result["built"] for result in results) == 1
    assert {result["kernels"][0]["key"] for result in results} == project.keys()


@pytest.mark.long
def test_threads_compile_once(project):
    project.with_header()
    with kcache.Cache() as cache, ThreadPoolExecutor(8) as threads:
        statuses = threads.map(lambda _: cache.build("k.cu", arch="90")[0].status, range(8))
        assert sorted(statuses) == ["built"] + ["cached"] * 7


@pytest.mark.long
def test_thirty_two_processes_open_an_empty_store(project):
    project.write({"k.cu": KERNEL})
    commands = [(*BUILD, f"-DV={n}") if n % 2 else ("list",) for n in range(32)]
    for process in [project.start(*command) for command in commands]:
        assert finish(process).stderr == ""
    assert len(project.json("list")["entries"]) == 16


def test_a_killed_builder_frees_its_lock_and_leaves_nothing_running(project, tmp_path):
    project.write({"k.cu": '#include "v.h"' + KERNEL, "v.h": ENDLESS, "endless.cu": ENDLESS})
    (tmp := tmp_path / "tmp").mkdir()
    builder = project.start(*BUILD, env={"TMPDIR": tmp})
    (worker,) = wait_until(project.workers)
    wait_until(lambda: cpu_ticks(worker) > 20)  # by now it has read the header
    assert list(project.store.glob("v1/locks/*"))
    builder.kill()
    project.write({"v.h": IS_A})
    assert counts(project.json(*BUILD)) == (1, 0, 0)  # the wait for a held lock is 10 minutes
    wait_until(lambda: not is_running(worker) and not os.listdir(tmp))


@pytest.mark.parametrize("command", [("warm", "--pin=p"), ("prune", "--all")])
@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.long), 4])
def test_a_kill_at_any_point_leaves_entries_whole_or_absent(project, command, stride):
    project.with_header()
    for call in count(1 + stride // 2, stride):
        shutil.rmtree(project.store, ignore_errors=True)
        if "prune" in command:
            project.build()
        killer = [sys.executable, "-c", KILLED_AT_CALL, str(call)]
        if project.run(*command, program=killer, status=None).returncode == 0:
            break
        assert {entry["key"] for entry in project.json("list")["entries"]} == project.keys()
        project.run("prune")
        assert not [
            p for name in ("tmp", "locks", "pending") for p in project.store.glob(f"v?/{name}/*")
        ]
        project.run("verify")
    assert call > 5


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", ["entries/*/*/*", "index.sqlite", "pins/*", "../CACHEDIR.TAG"])
@pytest.mark.long
def test_damage_to_any_file_heals(project, victim, damage):
    project.with_header()
    with kcache.Cache() as cache:
        (first,) = cache.warm(pin="p")
    project.run("list")
    (path,) = {x.resolve() for x in project.store.glob(f"v?/{victim}")}
    DAMAGE[damage](path, path.read_bytes())
    if "entries" in victim:
        assert project.json("verify", status=1)["problems"][0]["key"] == first.key
    with kcache.Cache() as cache:
        (healed,) = cache.warm(pin="p")
    assert (value_in(healed.binary), healed.status) == (
        A,
        "built" if "entries" in victim else "cached",
    )
    assert project.json("verify")["checked"] == 1


def test_any_damaged_page_of_the_index_is_survived(project):
    project.with_matrix(3)
    project.run("warm")
    project.run("list")
    path = project.store / "v2/index.sqlite"
    whole = path.read_bytes()
    for start in range(0, len(whole), 4096):
        path.write_bytes(whole[: start + 100] + b"\x55" * 3996 + whole[start + 4096 :])
        project.run("verify", "--repair")
        assert project.sql("PRAGMA integrity_check") == [("ok",)]
        assert {key for (key,) in project.sql("SELECT key FROM entries")} == project.keys()


@pytest.mark.long
def test_a_locked_index_stops_nothing(project):
    project.with_header()
    project.run("warm")
    with closing(sqlite3.connect(project.store / "v2/index.sqlite")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert counts(project.json("warm", "--arch=80,90")) == (1, 1, 0)
        assert len(project.json("list")["entries"]) == 2
    assert len(project.json("list")["entries"]) == project.json("verify")["checked"] == 2


@pytest.mark.parametrize("room", [0, 1000])
@pytest.mark.long
def test_a_full_disk(project, room):
    def full():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    project.write({"k.cu": '#include "v.h"\n#include <cuda_fp16.h>' + KERNEL, "v.h": IS_A})
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "80,90"'})
    piped = project.run(*BUILD, "-o", "-", preexec_fn=full, text=False)
    assert value_in(piped.stdout) == A
    assert project.run(*BUILD, "--arch=80", preexec_fn=full).stderr.count("warning") == 1
    assert str(project.store) in project.run("warm", preexec_fn=full, status=1).stderr
    assert not project.entry_files() and not list(project.store.glob("v1/tmp/*"))


@pytest.mark.parametrize("situation", ["read-only", "read-only without an index", "another's"])
@pytest.mark.long
def test_a_store_that_cannot_be_written(project, situation):
    project.with_header()
    project.run("warm", umask=0o022)
    if "without" in situation:
        (project.store / "v2/index.sqlite").unlink()
    if situation == "another's" and os.geteuid():
        pytest.skip("only root can give a store to another user")
    for path in (project.store, *project.store.rglob("*")):
        if situation == "another's":
            os.chown(path, 12345, 12345)
        else:
            path.chmod(path.stat().st_mode & ~0o222)
    reader = {"preexec_fn": obey_permissions}
    assert project.run("warm", **reader).stderr == ""
    assert (
        len(project.json("list", **reader)["entries"])
        == project.json("verify", **reader)["checked"]
        == 1
    )
    assert project.json("inspect", "k.cu", **reader)["entries"][0]["state"] == "fresh"
    assert "--pin" in project.run("doctor", **reader).stdout
    project.with_header(B)
    assert project.run(*BUILD, "-o", "out", **reader).stderr.count("warning") == 1
    assert value_in(Path("out").read_bytes()) == B
    project.run("warm", status=1, **reader)
    project.run("prune", "--all", status=1, **reader)


def test_a_read_only_home(project, tmp_path):
    project.with_header()
    (home := tmp_path / "home").mkdir(0o555)
    env = {"HOME": home, "KCACHE_DIR": "", "XDG_CACHE_HOME": ""}
    assert counts(project.json(*BUILD, env=env, preexec_fn=obey_permissions)) == (1, 0, 0)
    assert project.json("list", env=env, preexec_fn=obey_permissions)["entries"] == []


@pytest.mark.parametrize(
    ("module", "name", "code", "happens"),
    [
        (os, "link", errno.ESTALE, False),
        (os, "link", errno.EPERM, False),
        (os, "link", errno.ENOENT, True),
        (os, "link", errno.EEXIST, True),
        (os, "listdir", errno.ESTALE, False),
        (os, "mkdir", errno.ESTALE, False),
        (fcntl, "flock", errno.ENOLCK, False),
    ],
)
def test_errors_of_a_network_file_system(project, monkeypatch, module, name, code, happens):
    real, failures = getattr(module, name), []

    def faulty(*arguments):
        if name != "flock" and (str(project.store) not in str(arguments[0]) or len(failures) == 2):
            return real(*arguments)
        failures.append(happens and real(*arguments))
        raise OSError(code, os.strerror(code))

    project.with_header()
    (job,) = jobs_of(kcache.Kernel("k.cu"))
    monkeypatch.setattr(module, name, faulty)
    with service_in_this_process() as get:
        assert get(job, CompileOptions(str(project.store)))["unstored"] is None and failures
    assert project.build().status == "cached"


@pytest.mark.long
def test_prunes_beside_readers_and_writers(project):
    project.with_matrix(12)
    project.store.mkdir()  # or the first prune may warn that there is no store
    for _ in range(3):
        busy = [project.start("warm", "-j1") for _ in range(2)]
        while any(process.poll() is None for process in busy):
            others = (("prune", "--max-size=0"), ("prune", "--all"), ("list",), ("verify",))
            busy += [p for p in [project.start(*command) for command in others] if p.wait() or 1]
        assert [finish(process).stderr for process in busy] == [""] * len(busy)


def test_a_header_saved_during_its_compile_is_never_stored_under_the_new_text(project):
    project.write({"k.cu": '#include "v.h"\n#include <cuda_fp16.h>' + KERNEL, "v.h": IS_A})
    done = threading.Event()

    def keep_saving():
        for turn in count():
            project.write({"new.h": (IS_A, IS_B)[turn % 2]})
            os.replace("new.h", "v.h")
            if done.wait(0.003):
                return

    with ThreadPoolExecutor(1) as saver:
        saver.submit(keep_saving)
        outcomes = [project.build(defines={"N": n}) for n in range(6)]
        done.set()
    for n, outcome in enumerate(outcomes):
        project.write({"v.h": f"#define V {value_in(outcome.binary)}\n"})
        assert project.build(defines={"N": n}).status == "cached"


def test_another_build_of_nvrtc_is_a_miss_that_names_it(project, other_nvrtc):
    project.with_header()
    project.run("warm")
    assert project.json("inspect", "k", env=other_nvrtc)["entries"][0]["state"] == "unknown"
    (kernel,) = project.json("warm", env=other_nvrtc)["kernels"]
    assert (
        kernel["status"] == "built"
        and "compiler NVRTC" in kernel["reason"]
        and "feed" in kernel["reason"]
    )


def test_the_key_ignores_hash_seed_locale_and_working_directory(project, tmp_path):
    project.write(
        {"é/k.cu": '// é\n#include "é.h"\n#include <cuda_fp16.h>' + KERNEL, "é/é.h": IS_A}
    )
    keys = set()
    for seed, locale, cwd in [("1", "C", "/"), ("2", "C.UTF-8", project.root)]:
        env = {"PYTHONHASHSEED": seed, "LC_ALL": locale, "KCACHE_DIR": tmp_path / seed}
        result = project.json(
            "build", project.root / "é/k.cu", "--arch=90", "-DA", "-DB", env=env, cwd=cwd
        )
        keys.add(result["kernels"][0]["key"])
    assert len(keys) == 1


def test_both_spellings_of_a_name_expression_resolve_from_the_store(project):
    project.write({"k.cu": "template <typename, typename> __global__ void k() {}"})
    spellings = ["k<float,float>", "k<float, float>"]
    project.build(name_expressions=spellings)
    assert project.build(name_expressions=spellings[::-1]).status == "cached"
    lowered = project.json("inspect", "k")["entries"][0]["name_expressions"]
    assert lowered == dict.fromkeys(spellings, "_Z1kIffEvv")


def test_an_ambiguous_prefix_lists_the_candidates(project):
    project.with_matrix(17)
    project.run("warm")
    keys = sorted(project.keys())
    one, other = next((a, b) for a, b in pairwise(keys) if a[0] == b[0])
    listed = project.run("inspect", one[0], status=2).stderr
    assert one[:12] in listed and other[:12] in listed
    assert [entry["key"] for entry in project.json("inspect", other[:12])["entries"]] == [other]


@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_crash_or_a_hang_fails_one_kernel_by_name(project, fault):
    project.write({"endless.cu": ENDLESS, "a.cu": "int a;", "b.cu": "int b;"})
    limit = "--timeout=3" if fault == "hang" else "--timeout=100"
    process = project.start(
        "build", "endless.cu", "a.cu", "b.cu", "--arch=90", "-j1", limit, "--json"
    )
    if fault == "crash":
        (worker,) = wait_until(project.workers)
        wait_until(lambda: cpu_ticks(worker) > 10)
        os.kill(worker, signal.SIGSEGV)
    result = json.loads(finish(process, 1).stdout)
    assert counts(result) == (2, 0, 1)
    said = "crashed on endless (SIGSEGV)" if fault == "crash" else "endless took over 3 s"
    assert said in result["kernels"][0]["error"]


def test_prune_all_takes_only_what_is_kcaches(project, tmp_path):
    project.with_header()
    foreign = [
        project.store / name for name in ("notes.txt", "v1/tmp/notes", "v2/entries/00/notes")
    ]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    project.run("warm", "--arch=80,90")
    linked = project.entry_files()[0]
    shutil.move(linked.parent, tmp_path / "outside")
    linked.parent.symlink_to(tmp_path / "outside")
    assert project.json("prune", "--all")["removed"] == 1
    assert all(path.exists() for path in [*foreign, tmp_path / "outside" / linked.name])
    assert not (project.store / "CACHEDIR.TAG").exists()


def test_a_fork_does_not_keep_a_dead_builders_lock(project):
    script = """if True:
        import os, sys, time
        from kcache.util.locks import locked
        with locked("lock", 1):
            if os.fork():
                os.kill(os.getpid(), 9)
            print(flush=True)
            sys.stdin.read()
    """
    process = project.start("-c", script, program=[sys.executable], stdin=subprocess.PIPE)
    process.stdout.readline()
    process.wait()
    with locks.locked("lock", 0) as held:
        assert held
    finish(process, -9)


def test_collecting_a_cache_in_the_middle_of_a_flush_does_not_hang(project):
    project.with_header()
    project.build()
    script = """if True:
        import gc, sys, kcache
        gc.disable()
        cache = kcache.Cache()
        cache.build("k.cu", arch="90")
        cache.cycle = cache
        del cache
        sys.addaudithook(lambda event, _: event == "sqlite3.connect" and gc.collect())
    """
    project.run("-c", script, program=[sys.executable])
    assert project.json("stats")["hits"] == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "totals SET size = size * 1000",
        "totals SET size = 'x'",
        "entries SET size = 1e9",
        "entries SET last_used = 1e300",
        "counters SET value = 'x'",
    ],
)
def test_wrong_values_in_the_index_evict_nothing(project, change):
    project.with_matrix(2)
    project.run("warm")
    project.run("list")
    project.sql(f"UPDATE {change}")
    assert len(project.json("list")["entries"]) == project.json("stats")["entries"] == 2
    assert project.json("prune", "--max-size=100K")["removed"] == 0


def test_a_damaged_pin_stays_a_problem_until_it_is_warmed_again(project):
    project.with_matrix(2)
    project.run("warm", "--pin=p")
    os.truncate(project.store / "v1/pins/p.pin", 70)
    project.run("verify", "--repair", status=1)
    assert (
        "damaged" in project.run("prune", "-q", "--max-size=0").stderr and len(project.keys()) == 1
    )
    project.run("warm", "--pin=p")
    project.run("verify")


def test_one_undeletable_entry_does_not_stop_a_prune(project):
    project.with_matrix(3)
    project.run("warm")
    project.entry_files()[0].parent.chmod(0o555)
    assert project.json("prune", "--all", preexec_fn=obey_permissions, status=1)["removed"] == 2
