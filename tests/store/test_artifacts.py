"""Artifacts share every command with entries. These tests need no framework."""

import os
import random
import time

import pytest
from support import counts, unwrapped

from kcache import settings
from kcache.clients.components import Components
from kcache.inputs.recording import jsonl
from kcache.model import artifact, stored
from kcache.model.artifact import ArtifactRequest, Kind
from kcache.util.errors import DamagedError

H100 = {"GPU": "H100"}


def request(name, kind=Kind.KERNEL, arch="sm_90"):
    return ArtifactRequest("other", kind, f"key of {name}", name, "0.1", arch)


def put(*requests, needs=dict, record=None, **chosen):
    components = Components(settings.load(**chosen))
    if record:
        jsonl.compact(record := os.path.abspath(record))
        components.reporter.record_into(record)
    for each in requests:
        components.artifacts.put(each, needs, {"k.cubin": each.name.encode() * 999}, 1)
    components.close()
    if record:
        jsonl.compact(record)


def get(wanted, needs=dict, **chosen):
    components = Components(settings.load(**chosen))
    try:
        return components.artifacts.get(wanted, needs)
    finally:
        components.close()


def names(project, *flags, **how):
    return sorted(entry["name"] for entry in project.json("list", *flags, **how)["entries"])


def test_files_survive_a_round_trip_and_a_forged_head_is_refused():
    rng = random.Random(23)
    for _ in range(40):
        files = {
            f"ü {n}.x": rng.randbytes(rng.choice([0, 9, 9999])) for n in range(rng.randint(0, 4))
        }
        made = artifact.create(request("k\udc80"), H100, rng.choice(["", "s0 > 4"]), files, 1, 2)
        assert artifact.decode_foreign(made.file, made.key).files == files
        body = made.file[stored.BODY :]
        for at in rng.sample(range(len(body)), 30):
            altered = body[:at] + bytes([rng.randrange(256)]) + body[at + 1 :]
            try:
                found = artifact.decode_foreign(stored.framed(made.file[:9], altered), made.key)
            except DamagedError:
                continue
            assert (found.request[:3], found.conditions) == (made.request[:3], H100)
    for name in ("../k.so", "/etc/passwd", "..", ""):
        with pytest.raises(DamagedError):
            artifact.create(request("k"), {}, "", {name: b"x"}, 1, 2)


def test_a_hit_needs_the_same_conditions_and_the_same_kind(project):
    put(tuning := request("k", Kind.TUNING), needs=lambda: H100)
    assert get(tuning, lambda: H100) == {"k.cubin": b"k" * 999}
    assert get(tuning, lambda: {"GPU": "H200"}) is get(request("k"), lambda: H100) is None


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
    os.truncate(next(project.store.glob("artifacts-v1/entries/*/*/*")), 50)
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
    put(*(request(name, Kind.EXECUTABLE) for name in kept))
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
