"""A program that was written against a release keeps working."""

import sys

import pytest
from support import REPOSITORY

import kcache


@pytest.mark.short
def test_all_that_was_public_in_a_release_still_is(project):
    pytest.importorskip("obstore")
    today = project.run(REPOSITORY / "tests/interface.py", program=[sys.executable]).stdout
    for release in ("0.1.0", "0.2.0", "0.3.0", "0.4.0"):
        released = (REPOSITORY / f"tests/fixtures/interface-{release}.txt").read_text().splitlines()
        assert len(released) > 400 and [x for x in released if x not in today.splitlines()] == []


def test_the_types_that_public_methods_return_are_public(project):
    outcome = project.build("int a;\n")
    assert type(outcome) is kcache.Outcome
    assert outcome.status is kcache.Status.BUILT and outcome.origin is kcache.Origin.COMPILER
    assert (kcache.Function.__name__, kcache.Lease._fields) == ("Function", ("device", "stream"))
