"""Where options may stand, and the one call that skips typer."""

import json
import sys

import pytest

pytestmark = pytest.mark.short


def test_common_options_may_come_before_the_command(project):
    project.with_header()
    assert not project.run("-q", "--cache-dir", "other", "warm").stdout
    listed = json.loads(project.run("--json", "--cache-dir=other", "list").stdout)
    assert listed["total_entries"] == 1
    overridden = project.run("--cache-dir=other", "list", "--cache-dir=empty", "--json").stdout
    assert json.loads(overridden)["total_entries"] == 0


def test_a_usage_error_is_json_only_if_kcache_was_asked_for_that(project):
    assert "--nonsense" in project.json("list", "--nonsense", status=2)["error"]
    assert not project.run("run", "--audit", "--frozen", "program", "--json", status=2).stdout


def test_a_run_skips_typer_unless_its_flags_need_it(project):
    traced = [sys.executable, "-X", "importtime", "-m", "kcache"]
    assert "typer" not in project.run("run", "--report", "r", "true", program=traced).stderr
    assert "typer" in project.run("run", "--quiet", "true", program=traced).stderr
    assert "No such option" in project.run("run", "--fro", "true", status=2).stderr
    for flag in ("--record", "--report", "--cache-dir", "--warm", "--allow", "--folder", "--pin"):
        said = {project.run("run", *x, flag, "--", "true", status=2).stderr for x in ([], ["-q"])}
        assert len(said) == 1 and flag in said.pop()
