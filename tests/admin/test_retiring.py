"""Cron can bound a node that pulls a release every day."""

import pytest

from kcache.store import pins
from kcache.store.eviction import Pruner
from kcache.store.files import Store
from kcache.store.index import Index

NAMES = ["v2", "night[1]", "night1", "night2", "v1"]


@pytest.fixture
def keys(project):
    """Pin one entry under each of NAMES, in that order, and return the keys by name."""
    found = {}
    for value, name in enumerate(NAMES):
        project.with_header(value)
        found[name] = project.json("warm", f"--pin={name}")["kernels"][0]["key"]
    return found


def test_the_pins_that_stay_are_those_last_pulled_or_warmed(project, keys):
    project.run("export", "v2.kcache", "--pin=v2")
    project.run("import", "v2.kcache", "--pin=v2")  # a rollback, which changes no byte of the pin
    flags = ("--keep-pins=2", "--max-size=0")
    said = project.run("prune", *flags, "--dry-run").stdout
    assert "Would release the pin 'night1'" in said and keys["night1"][:12] in said
    assert project.keys() == set(keys.values())
    assert project.json("prune", *flags)["unpinned"] == ["night1", "night2", "night[1]"]
    assert project.keys() == {keys["v1"], keys["v2"]}
    assert project.json("prune", "--keep-pins=9")["unpinned"] == []
    assert project.json("prune", "--keep-pins=1", "--unpin=v1")["unpinned"] == ["v1"]
    assert project.json("prune", "--keep-pins=0")["unpinned"] == ["v2"]


def test_unpin_takes_a_name_before_a_glob(project, keys):
    def released(*flags):
        return project.json("prune", "--dry-run", *flags)["unpinned"]

    assert released("--unpin=night[1]") == ["night[1]"]
    assert released("--unpin=night?", "--unpin=v[2-9]") == ["night1", "night2", "v2"]
    assert released("--unpin=old-*") == []  # so that cron stays silent
    assert "no pin 'old'" in project.run("prune", "--unpin=v*", "--unpin=old", status=2).stderr
    for flag in ("--all", "--cupy-cache", "--keep-pins=-1"):
        project.run("prune", "--keep-pins=1", flag, status=2)
    assert len(released("--unpin=*")) == len(NAMES)


def test_a_release_that_is_pulled_again_during_its_prune_stays_whole(project, keys):
    with Index(store := Store(str(project.store))) as index:
        pruner = Pruner(index)
        pruner.begin(["*"], None)
        pins.write(store, "v1", [keys["v1"]])
        pruner.remove()
    assert project.keys() == {keys["v1"]}
