"""Release 0.3.0 itself, taken from git, fills a store and a remote for this one to go on with."""

import shutil
from functools import partial

import pytest
from support import A, counts, make_key, node, released, value_in


@pytest.fixture
def old(project):
    """Return a function that runs a command of 0.3.0, which has pinned one entry and hit it."""
    project.with_header()
    run = partial(project.json, env=released("0.3.0"))
    run("warm", "--pin=v1")
    for _ in range(2):
        run("build", "k.cu", "--arch=90")
    assert [path.parts[-5] for path in project.entry_files()] == ["v1"]
    return run


def test_its_counts_and_times_of_use_are_taken_over_once(project, old):
    stats, (entry,) = old("stats"), old("list")["entries"]
    assert (stats["hits"], entry["hits"]) == (2, 2)
    shutil.copytree(project.store, "layer")
    as_a_layer = {"KCACHE_DIR": "empty", "KCACHE_LAYERS": "layer"}
    for env in ({}, {}, as_a_layer):
        (listed,) = project.json("list", env=env)["entries"]
        for name in ("key", "name", "hits", "last_used", "size"):
            assert listed[name] == entry[name]
    now = project.json("stats")
    for name in ("entries", "hits", "misses", "seconds_saved", "clients"):
        assert now[name] == stats[name]


def test_a_signed_release_that_it_has_pushed_is_pulled_and_hits(project, old, monkeypatch):
    pytest.importorskip("obstore")
    make_key("ci")
    monkeypatch.setenv("KCACHE_REMOTE", f"file://{project.root}/remote")
    old("push", "--pin=v1", "--sign=ci.pem")
    env = node("new") | {"KCACHE_TRUSTED_KEYS": "ci.pub"}
    project.run("pull", "v1", env=env)
    monkeypatch.delenv("KCACHE_REMOTE")
    assert counts(project.json("warm", "--check", "--strict", env=env)) == (0, 1, 0)
    assert project.json("list", "--pin=v1", env=env)["release"]["trusted"]
    assert value_in(project.build(store=env["KCACHE_DIR"]).binary) == A
