"""Artifacts share every command with entries. These tests need no framework."""

import hashlib
import os
import random
import sys
import time
from contextlib import closing, suppress

import pytest
from support import counts, read_entry, unwrapped

from kcache import settings
from kcache.clients.components import Components
from kcache.inputs.recording import jsonl
from kcache.model import entryfile
from kcache.model.entry import Head, Includes, Inputs
from kcache.model.request import Compiler, IncludeContext, Job, Request
from kcache.store.files import decode_foreign
from kcache.util import blobs
from kcache.util.errors import DamagedError

H100 = {"GPU": "H100"}


def request(name, kind="kernel", arch="sm_90", needs=None):
    """Return the job of a framework that this release of kcache does not know."""
    wanted = Request(f"key of {name}", (), arch, kind, framework="other")
    context, compiler = IncludeContext(tool="other", client="other"), Compiler("", "", "other 0.1")
    return Job(wanted, context, name, compiler, conditions=needs or {})


def put(*jobs, record=None, **chosen):
    with closing(Components(settings.load(**chosen))) as components:
        if record:
            jsonl.compact(record := os.path.abspath(record))
            components.reporter.record_into(record)
        for job in jobs:
            components.resolver.put(job, {"k.cubin": job.name.encode() * 999}, 1)
    if record:
        jsonl.compact(record)


def get(job, **chosen):
    with closing(Components(settings.load(**chosen))) as components:
        for found in components.resolver.candidates(job):
            components.resolver.use(job, found)
            return dict(found.entry.files)
    return None


def created(job, files, **more):
    return entryfile.create(Head.of(job, Includes(), 2, **more), Inputs(job.request), files)


def names(project, *flags, **how):
    return sorted(entry["name"] for entry in project.json("list", *flags, **how)["entries"])


def test_files_survive_a_round_trip_and_a_forged_head_is_refused():
    rng = random.Random(23)
    for _ in range(40):
        sizes = rng.choices([0, 9, 9999], k=rng.randint(0, 4))
        files = {f"a/ü {n}.x": rng.choice([rng.randbytes, bytes])(x) for n, x in enumerate(sizes)}
        made = created(request("k\udc80", needs=H100), files, variant=rng.choice(["", "s0 > 4"]))
        assert decode_foreign(made.file, made.key).files == files
        body = made.file.read(entryfile.BODY)
        for at in rng.sample(range(len(body)), 30):
            forged = body[:at] + bytes([rng.randrange(256)]) + body[at + 1 :]
            file = blobs.of(entryfile.MAGIC + hashlib.sha256(forged).digest() + forged)
            with suppress(DamagedError):
                found = decode_foreign(file, made.key)
                assert (found.inputs.request.source, found.conditions) == ("key of k\udc80", H100)
    for name in ("../k.so", "/etc/passwd", "..", "", "a/../../b", "a/", "a//b", "./a"):
        with pytest.raises(DamagedError):
            decode_foreign((made := created(request("k"), {name: b"x"})).file, made.key)


def test_a_hit_needs_the_same_conditions_and_the_same_kind(project):
    put(tuning := request("k", "tuning", needs=H100))
    assert get(tuning) == {"k.cubin": b"k" * 999}
    assert get(tuning._replace(conditions={"GPU": "H200"})) is get(request("k", needs=H100)) is None


def test_an_entry_cannot_disown_being_host_code(project):
    put(request("k"))
    assert get(request("k")) and not get(request("k")._replace(is_host_code=True))


@pytest.mark.long
def test_a_large_entry_is_shipped_and_checked_in_little_memory(project, tmp_path):
    pytest.importorskip("obstore")
    size = 96 << 20
    with closing(Components(settings.load())) as components:
        components.resolver.put(request("large"), {"kernel": bytes(size)}, 1)
    peak = "import sys, tracemalloc as t, kcache.__main__ as m; t.start()\ntry: m.main()\nfinally:"
    peak += " print(t.get_traced_memory()[1])"
    env = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    for command in ("verify", "export a", "import a --cache-dir=b --pin=p", "push --cache-dir=b"):
        said = project.run(*command.split(), program=[sys.executable, "-c", peak], env=env).stdout
        assert int(said.split()[-1]) < size * 0.7, command


def test_the_commands_treat_artifacts_and_entries_alike(project):
    put(request("old"), request("used"))
    project.with_header()
    project.run("warm")
    time.sleep(0.01)
    get(request("used"))
    assert names(project) == ["k", "old", "used"] and names(project, "--client=other") == [
        "old",
        "used",
    ]
    assert "used [other kernel]" in project.run("list").stdout
    stats = project.json("stats")
    assert (stats["entries"], stats["clients"]["other"]["hits"]) == (3, 1)
    assert project.json("inspect", "used")["entries"][0]["files"] == {"k.cubin": 3996}
    assert project.run("inspect", "used", "-o", "-").stdout == "used" * 999
    assert project.json("verify", "--rebuild")["checked"] == 3
    assert counts(project.json("warm", "--from-store", "--strict")) == (0, 1, 0)
    project.run("prune", "--stale", f"--max-size={stats['size'] - 1}B")
    assert names(project) == ["k", "used"]
    os.truncate(next(x for x in project.entry_files() if read_entry(x).name == "used"), 50)
    assert project.json("verify", status=1)["problems"][0]["problem"].startswith("damaged")
    project.run("verify", "--repair")
    assert names(project) == ["k"]


def test_auto_prune_counts_artifacts(project, monkeypatch):
    put(request("a"), request("b"))
    monkeypatch.setenv("KCACHE_AUTO_PRUNE", "1")
    put(request("c"), max_size=f"{project.json('stats')['size'] + 99}B")
    assert names(project) == ["b", "c"]


def test_warm_names_what_it_lacks_and_pins_only_the_whole(project, tmp_path):
    pytest.importorskip("obstore")
    places = {"own": project.store, "layered": "layer", "remote": "far", "lost": "lost"}
    for name, store in places.items():
        put(request(name), dir=store, record="r.jsonl")
    put(request("other", arch="sm_80"), dir="lost", record="r.jsonl")
    env = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    project.run("push", "--cache-dir=far", env=env)
    env["KCACHE_LAYERS"] = "layer"
    warm = ("warm", "r.jsonl", "--arch=90")
    assert project.json(*warm, "--check", env=env, status=1)["missing"] == 2
    for flag in ("--strict", "--pin=v1"):
        assert project.json(*warm, flag, env=env, status=1)["missing"] == 1
    assert project.json("stats")["pins"] == {}
    said = unwrapped(project.run(*warm, env=env).stderr)
    assert "1 artifact of other for sm_90, such as lost" in said and "once on that GPU" in said
    assert "recorded for sm_86" in project.run("warm", "r.jsonl", "--arch=86").stderr
    put(request("lost"))
    project.run(*warm, "--pin=v1", env=env)
    for flag in ("--check", "--pin=v1"):  # for a GPU that nothing was recorded on
        project.run("warm", "r.jsonl", "--arch=86", flag, env=env, status=1)
    project.run("prune", "--max-size=0")
    assert names(project, "--pin=v1", env=env) == ["layered", "lost", "own", "remote"]
    states = {x["name"]: x["state"] for x in project.json("inspect", "r.jsonl")["kernels"]}
    assert (states["own"], states["other"]) == ("fresh", "missing")


def test_list_shortens_a_tag_before_a_name(project):
    kept = ["short", "a_name_of_twenty_chr", "a_name_that_takes_all_31_places"]
    put(*(request(name, "executable") for name in kept))
    shown = project.run("list").stdout
    assert all(f" {name} " in shown for name in kept) and "short [other executable]" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_bundle_with_no_pin_carries_artifacts_too(project):
    put(request("a"))
    project.with_header()
    project.run("warm")
    project.run("export", "all.kcache")
    project.run("import", "all.kcache", "--cache-dir=other")
    assert names(project, "--cache-dir=other") == ["a", "k"]
