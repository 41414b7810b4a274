"""What one process has learned from installed files spares the next, and never misleads it."""

import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support import KERNEL, A, B, altered, jobs_of, node, read_entry, value_in

import kcache
from kcache.model.entry import ABSENT, Lookup
from kcache.tools.includes.checker import Checker
from kcache.util import stat_cache

SETTLED = 2.1  # seconds; no record is kept of a newer file
# For `python -c`, with a command's arguments: it also prints the headers that it opens.
NOTING_READS = """if True:
    import sys
    from kcache.__main__ import main
    sys.addaudithook(lambda event, x: event == "open" and str(x[0]).endswith(".h") and print(x[0]))
    main()
"""


@pytest.fixture(autouse=True)
def true_times(project):
    path = str(project.root)
    if not stat_cache._has_true_times(path, stat_cache.signature(os.stat(path))):
        pytest.skip("no record is kept on this file system")


def rewrite(path, text):
    """Change a file's content in place, and keep its size and its mtime."""
    before = os.stat(path)
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size


def relink(target, path):
    os.symlink(target, f"{path}.new")
    os.replace(f"{path}.new", path)


CHANGES = {
    "rewritten": lambda package: rewrite(package / "one/v.h", f"#define V {B}"),
    "shadowed": lambda package: (package / "first/v.h").write_text(f"#define V {B}"),
    "linked to": lambda package: (package / "later.h").write_text(f"#define V {B}"),
    "relinked": lambda package: relink("other", package / "second"),
}


@pytest.mark.long
def test_a_later_process_reads_no_installed_header_and_notices_each_change(project):
    env = {"PYTHONPATH": os.pathsep.join([f"{project.root}/site-packages", *sys.path[1:]])}
    for name in CHANGES:
        package = project.root / "site-packages" / name
        headers = {"one/v.h": f"#define V {A}", "other/v.h": f"#define V {B}", "first/x.h": ""}
        project.write({package / file: text for file, text in headers.items()})
        relink("one", package / "second")
        if name == "linked to":
            relink("../later.h", package / "first/v.h")
    time.sleep(SETTLED)
    for name, change in CHANGES.items():
        package = project.root / "site-packages" / name
        project.write({"k.cu": f"#include <v.h> // {name}{KERNEL}"})

        def built(package=package):
            flags = ("--arch=90", f"-I{package}/first", f"-I{package}/second", "-ok.cubin")
            said = project.run(
                "build", "k.cu", *flags, program=[sys.executable, "-c", NOTING_READS], env=env
            )
            return value_in(Path("k.cubin").read_bytes()), "second/v.h" in said.stdout

        built(), built()
        assert built() == (A, False)
        change(package)
        assert built()[0] == B
    project.run("prune", "--all")
    assert not list(project.store.glob("v2/stat-cache*"))


def test_a_check_for_cupy_does_not_vouch_for_a_caller_that_can_see_a_headers_folder(project):
    kernel = kcache.Kernel(f"#include <vector_types.h>\n#define V {A}{KERNEL}")
    (job,) = jobs_of(kernel)
    with kcache.Cache() as cache:
        cache.build(kernel, arch="sm_90")
    (entry,) = map(read_entry, project.entry_files())
    includes = entry.inputs.includes
    elsewhere = Lookup("shown found in", 0, "/another/folder", ABSENT)
    includes = replace(includes, lookups=(*includes.lookups, elsewhere))
    entry = altered(
        entry, inputs=entry.inputs._replace(includes=includes), includes_digest=includes.digest
    )
    records = stat_cache.StatCache(str(project.root))
    assert Checker(records).check(entry, job)
    if not list(project.root.glob("stat-cache-*/*")):
        pytest.skip("no record is kept of this installation's headers")
    native = job._replace(context=job.context._replace(library="libnvrtc.so"))
    assert not Checker(records).check(entry, native)


def test_a_file_that_is_as_new_as_its_record_or_has_a_made_up_time_gets_none(project):
    project.write({"v.h": "a"})
    assert not stat_cache.Statuses.of(["v.h", "/proc/version", "gone"]).files
    records = stat_cache.StatCache(str(project.root))
    records.put(
        "key", stat_cache.Statuses.packed({"/proc/version": (os.stat("/proc").st_dev, 0, 0, 0, 1)})
    )
    assert os.listdir() == ["v.h"]


@contextmanager
def mounted(*options, changes=""):
    """Mount a new ext4 image on `disk`. `options` are for mkfs, and `changes` for debugfs."""
    if not stat_cache._mount_of("/") or not shutil.which("debugfs"):
        pytest.skip("needs Linux 6.8 and e2fsprogs")
    os.makedirs("disk", exist_ok=True)
    subprocess.run(["mkfs.ext4", "-qF", *options, "image", "8M"], check=True)
    subprocess.run(["debugfs", "-wf-", "image"], input=changes.encode(), check=True)
    if subprocess.run(["mount", "-oloop", "image", "disk"]).returncode:
        pytest.skip("needs the right to mount an image")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", "disk"], check=True)


@pytest.mark.long
def test_a_record_of_an_images_files_holds_only_while_that_image_is_mounted(project):
    """Two reproducible images give their files the same statuses, whatever those hold."""
    header, records, found = f"{project.root}/disk/v.h", stat_cache.StatCache(str(project.root)), []
    times = "".join(f"sif v.h {x} 20200101\nsif v.h {x}_extra 0\n" for x in ("ctime", "mtime"))
    for value in (A, B):
        project.write({"tree/v.h": f"#define V {value}"})
        with mounted("-dtree", changes=times):
            assert records.get("key") is None
            found.append(stat_cache.Statuses.of([header]))
            records.put("key", found[-1], value)
            assert records.get("key")[1] == value
    assert found[0].files[header][1:] == found[1].files[header][1:]


@pytest.mark.long
def test_a_header_that_is_rewritten_within_one_tick_of_the_clock_is_noticed(project, monkeypatch):
    header, site = "disk/site-packages/p/v.h", project.root / "disk/site-packages"
    kernel = kcache.Kernel("#include <v.h>" + KERNEL, include=[site / "p"])
    with mounted("-I128"), kcache.Cache() as living:  # such small inodes hold whole seconds
        project.write({header: f"#define V {A}"})
        monkeypatch.syspath_prepend(site)
        statuses = []
        for value in (A, B) * 10:
            rewrite(header, f"#define V {value}")
            statuses.append(stat_cache.signature(os.stat(header)))
            with kcache.Cache() as new:  # which has only the store's records
                for cache in (living, new):
                    assert value_in(cache.build(kernel, arch="sm_90")[0].binary) == value
    assert len(set(statuses)) < len(statuses)


@pytest.mark.long
def test_a_header_that_a_new_layer_of_an_overlay_adds_is_noticed(project, monkeypatch):
    """The folders of an overlay show their top layer's status, whatever lies below that."""
    files = {
        "top/p/a/other.h": "",
        "base/p/b/v.h": f"#define V {A}",
        "mid/p/a/v.h": f"#define V {B}",
    }
    project.write(files)
    (site := project.root / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    kernel = kcache.Kernel("#include <v.h>" + KERNEL, include=[site / "p/a", site / "p/b"])
    time.sleep(SETTLED)
    for layers, value in (("top:base", A), ("top:mid:base", B)):
        if subprocess.run(["mount", "-toverlay", f"-olowerdir={layers}", "none", site]).returncode:
            pytest.skip("needs the right to mount an overlay")
        try:
            with kcache.Cache() as cache:
                assert value_in(cache.build(kernel, arch="sm_90")[0].binary) == value
        finally:
            subprocess.run(["umount", "--lazy", site], check=True)


def test_statuses_hold_exactly_while_python_sees_the_same_ones(project):
    rng = random.Random(34)
    names = ["a", "b", "\xe9", "\udcff", "link", "x" * 255]
    paths = ["/".join(rng.choices([*names, ".."], k=rng.randint(1, 3))) for _ in range(60)]
    paths += ["a/", "/", "y" * 5000 + "/a", *(f"{project.root}/{x}" for x in names)]
    changes = [
        lambda path: Path(path).write_text("a" * rng.randrange(3)),
        lambda path: os.symlink(rng.choice(names), path),
        lambda path: os.utime(path, ns=(0, -rng.randrange(10**12))),
        *(os.mkdir, os.mkdir, os.unlink, os.rmdir),
    ]

    def seen(chosen):
        return {x: stat_cache.signature(os.stat(x)) for x in chosen if os.path.exists(x)}

    answers, descriptors = set(), len(os.listdir("/proc/self/fd"))
    for _ in range(1000):
        before = seen(chosen := {x for x in rng.sample(paths, 8) if not x.endswith("..")})
        statuses = stat_cache.Statuses.packed(before, chosen - before.keys())
        with suppress(OSError):
            rng.choice(changes)("/".join(rng.choices(names, k=rng.randint(1, 2))))
        answers.add(holds := statuses.hold())
        assert holds == (seen(chosen) == before)
    assert len(answers) == 2 and len(os.listdir("/proc/self/fd")) == descriptors


def test_a_damaged_or_foreign_record_is_ignored(project):
    rng, records = random.Random(34), stat_cache.StatCache(str(project.root))
    project.write({"v.h": "a"})
    records.put(
        "key", stat_cache.Statuses.packed({"v.h": stat_cache.signature(os.stat("v.h"))}), [123]
    )
    (file,) = project.root.glob("stat-cache-*/*")
    whole = file.read_bytes()
    for _ in range(300):
        at = rng.randrange(len(whole))
        file.write_bytes(
            whole[:at] + rng.randbytes(rng.randrange(2)) + whole[at + rng.choice([1, 999]) :]
        )
        found = records.get("key")
        assert found is None or found[1] == [123]
    file.write_bytes(whole)
    assert records.get("key")[1] == [123] and records.get("other") is None
    if not os.geteuid():
        os.chown(file, 1234, 1234)
        assert records.get("key") is None


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.long
def test_a_commands_installed_header_is_noticed_after_a_record(project):
    headers = {f"site-packages/p/{number}.h": f"// {number}" for number in range(120)}
    includes = "".join(f'#include "{name}"\n' for name in [*headers, "site-packages/p/v.h"])
    project.write(
        headers | {"site-packages/p/v.h": f"#define V {A}", "f.c": f"{includes}int v = V;"}
    )
    time.sleep(SETTLED)

    def built():
        project.run("run", "--", "gcc", "-c", "f.c")
        return value_in(Path("f.o").read_bytes())

    assert [built() for _ in range(3)] == [A] * 3 and list(project.store.glob("v2/stat-cache*/*"))
    rewrite("site-packages/p/v.h", f"#define V {B}")
    assert built() == B and project.json("stats")["hits"] == 2


@pytest.mark.frameworks("triton")
def test_triton_hashes_its_library_once(project):
    code = """if True:
        import sys, triton.runtime.cache as cache
        sys.addaudithook(lambda kind, x: kind == "open" and "libtriton" in str(x) and print("read"))
        print(cache.triton_key(), sorted(x for x in sys.modules if x.startswith("triton")))"""
    stock = project.run("-c", code, program=[sys.executable], env=node("stock")).stdout
    (project.store / "v2").mkdir(parents=True)
    time.sleep(SETTLED)  # that run may have written bytecode
    first, second = (project.run("run", "--", sys.executable, "-c", code).stdout for _ in range(2))
    assert first == stock == f"read\n{second}"
