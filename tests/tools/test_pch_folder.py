"""Precompiled headers that outlive their run."""

import errno
import fcntl
import os
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from freshness_cases import IS_A, IS_B
from support import ENDLESS, KERNEL, A, B, cpu_ticks, jobs_of, needs_nvrtc, value_in, wait_until

import kcache
from kcache import settings
from kcache.clients.components import Components
from kcache.ipc.connection import Cancel
from kcache.tools.pch_folder import PchFolder

pytestmark = needs_nvrtc(12, 8)

# kcache knows this name as slow to parse, so even a single build saves a precompiled header.
HEADER = "inc/cooperative_groups.h"


@pytest.fixture
def build(project):
    """Return a function that builds a new edit in a new service, and returns (V, reused a PCH)."""
    project.write({HEADER: '#include "v.h"\n', "inc/v.h": IS_A})
    edits = iter(range(1000))

    def build():
        project.write({"k.cu": f"#include <cooperative_groups.h>\n// {next(edits)}{KERNEL}"})
        before = {path: path.stat().st_ino for path in pch_files("*.pch")}
        outcome = project.build(include=["first", "inc"], cupy_defaults=False)
        is_reused = before == {path: path.stat().st_ino for path in pch_files("*.pch")} != {}
        (entry,) = project.json("inspect", outcome.key)["entries"]
        return value_in(outcome.binary), is_reused and entry["precompiled_header"]

    return build


def pch_files(pattern="*"):
    return sorted(Path(PchFolder.of_user(0).folder).glob(pattern))


@pytest.mark.short
@pytest.mark.long
def test_a_later_run_uses_one_until_its_files_change(project, build):
    assert [build(), build()] == [(A, False), (A, True)] and len(pch_files("*.passed")) == 1
    project.write({"inc/v.h": IS_A})  # only its time changes
    assert build() == (A, True)
    project.write({"inc/v.h": IS_B})
    assert [build(), build()] == [(B, False), (B, True)]
    project.write({"first/cooperative_groups.h": IS_A})
    assert build() == (A, False)
    assert project.json("verify", "--rebuild")["rebuilt"] == 6


def test_an_installed_packages_headers_are_checked_too(project, tmp_path, monkeypatch):
    folder = tmp_path / "site-packages/pkg"
    monkeypatch.syspath_prepend(folder.parent)
    for number, (text, value) in enumerate([(IS_A, A), (IS_B, B)]):
        project.write({f"{folder}/cooperative_groups.h": text})
        source = f"#include <cooperative_groups.h>\n// {number}{KERNEL}"
        assert (
            value_in(project.build(source, include=[folder], cupy_defaults=False).binary) == value
        )
        assert len(pch_files("*.pch")) == 1


@pytest.mark.parametrize("damage", ["a bit", "the trace", "cut short", "empty"])
@pytest.mark.long
def test_a_damaged_one_is_made_again(build, damage):
    build()
    (path,) = pch_files("*.pch")
    data = bytearray(path.read_bytes())
    data[-20 if damage == "the trace" else random.Random(1).randrange(len(data) // 2)] ^= 1
    path.write_bytes({"cut short": data[: len(data) // 2], "empty": b""}.get(damage, data))
    assert [build(), build()] == [(A, False), (A, True)]


@pytest.mark.parametrize("what", ["folder", "file", "owner", "link"])
def test_none_is_used_that_someone_else_could_have_written(build, what):
    build()
    (path,) = pch_files("*.pch")
    if what == "owner" and os.geteuid():
        pytest.skip("only root can give a file away")
    if what == "owner":
        os.chown(path, 65534, -1)
    elif what == "link":
        path.parent.symlink_to(path.parent.rename(f"{path.parent}-real"))
    else:
        (path if what == "file" else path.parent).chmod(0o777)
    opened = path.stat().st_atime_ns
    assert build()[0] == A
    assert not pch_files("*.passed") and (
        what in ("file", "owner") or path.stat().st_atime_ns == opened
    )


def test_an_nvrtc_that_fails_the_self_check_keeps_none(build):
    build()
    (probe,), (header,) = pch_files("*.probe"), pch_files("*.pch")
    with open(probe, "r+b") as file:
        file.seek(probe.stat().st_size // 8)
        file.write(b"\xff" * (probe.stat().st_size // 2))
    assert build()[0] == A and len(pch_files("*.failed")) == 1
    header.unlink()
    assert build() == (A, False) and not pch_files("*.pch")


@pytest.mark.long
def test_a_failed_write_is_not_held_against_a_header(project, build):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)

    assert [build(), build()] == [(A, False), (A, True)]
    pch_files("*.pch")[0].unlink()
    project.write({"k.cu": Path("k.cu").read_text() + "// more"})
    flags = ["--arch=90", "-Ifirst", "-Iinc", "--no-cupy-defaults"]
    project.run("build", "k.cu", *flags, preexec_fn=limited)
    assert [build(), build()] == [(A, False), (A, True)]


def test_nobody_waits_for_a_kernel_that_makes_one_in_passing(project):
    project.write({HEADER: "", "inc/endless.cu": ENDLESS})
    start = "#include <cooperative_groups.h>\n"
    slow, quick = (kcache.Kernel(start + rest, include=["inc"]) for rest in (f";\n{ENDLESS}", ";"))
    cancel = Cancel()
    with closing(Components(settings.load())) as components, ThreadPoolExecutor() as threads:
        threads.submit(
            components.resolver.build, *jobs_of(slow), components.service.options, cancel
        )
        try:
            wait_until(lambda: any(cpu_ticks(pid) > 20 for pid in project.workers()))
            assert (
                threads.submit(components.resolver.get, *jobs_of(quick)).result(30).entry.built.pch
            )
        finally:
            cancel.set()


def test_they_are_bounded_shown_and_pruned(project, monkeypatch):
    def build(number):
        sources = (f"#include <cooperative_groups.h>\n#define V {n}{KERNEL}" for n in range(3))
        described = {"include": ["inc"], "defines": {"N": number}, "cupy_defaults": False}
        with kcache.Cache() as cache:
            cache.build(*(kcache.Kernel(each, **described) for each in sources), arch="90", jobs=1)
        return project.json("stats")["header_cache"]

    project.write({HEADER: ""})
    size = build(0)["size"] and pch_files("*.pch")[0].stat().st_size
    monkeypatch.setenv("KCACHE_HEADER_CACHE_SIZE", f"{size * 7 // 2}B")  # the probe takes one PCH
    assert [build(n)["headers"] for n in (1, 2, 3)] == [2, 2, 2]
    assert "2 precompiled" in project.run("stats").stdout
    assert not list(project.store.rglob("*.pch"))

    old = pch_files("*.pch")[0]
    os.utime(old, (time.time() - 40 * 86400, time.time()))
    (old.parent / f"{'0' * 32}.new").touch()
    (old.parent / "mine.pch").touch()
    assert project.json("prune")["headers"] == 0 and not pch_files("*.new")
    assert project.json("prune", "--older-than=30d", "--dry-run")["headers"] == 1 and old.exists()
    assert project.json("prune", "--older-than=30d")["header_bytes"] > 0 and not old.exists()
    project.run("prune", "--all")
    assert [path.name for path in pch_files()] == ["CACHEDIR.TAG", "mine.pch"]


@pytest.mark.parametrize("limit", ["0", "1k"])
def test_a_batch_still_shares_a_pch_that_does_not_fit_the_folder(project, monkeypatch, limit):
    monkeypatch.setenv("KCACHE_HEADER_CACHE_SIZE", limit)
    project.write({"inc/v.h": IS_A})
    kernels = [kcache.Kernel(f"#include <v.h>\n// {n}{KERNEL}", include=["inc"]) for n in range(4)]
    with kcache.Cache() as cache:
        cache.build(*kernels, arch="90", jobs=1)
    assert all(entry["precompiled_header"] for entry in project.json("inspect", "k")["entries"])
    assert sum(path.stat().st_size for path in pch_files()) <= 1024


def test_without_flock_a_header_that_is_being_written_is_spared(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    folder = PchFolder(str(tmp_path / "headers"), 1 << 20)
    assert folder.prepare()
    with folder.new_file() as (_, fresh), folder.new_file() as (_, abandoned):
        os.utime(abandoned, (0, 0))
        folder.trim()
        assert os.path.exists(fresh) and not os.path.exists(abandoned)
