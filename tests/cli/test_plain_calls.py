"""A call that goes around typer means what it would mean to typer."""

import inspect
import random
import sys

import pytest
import typer

from kcache.cli import app, parameters, with_typer

ODD_WORDS = ["--", "-", "", "=", "a", "a", "b=c", "0", "3", "-1", "\u0663", " 3", "--froz", "-qq"]


@pytest.mark.short
@pytest.mark.parametrize("name", app.COMMANDS)
def test_a_plain_call_is_read_as_typer_reads_it(name):
    (command, interspersed), rng = app.load(name), random.Random(name)
    theirs = typer.main.get_command(with_typer.app({name: app.load(name)})).commands[name]
    flags = [flag for option in theirs.params for flag in option.opts if flag.startswith("-")]
    defaults = {p.name: p.default for p in inspect.signature(command).parameters.values()}
    plain = 0
    for _ in range(1500):
        words = [
            rng.choice(ODD_WORDS)
            if rng.random() < 0.5
            else rng.choice(flags) + rng.choice(["", "", "", "", "=", "=a=b", "=2", "a", "2"])
            for _ in range(rng.randint(0, 4))
        ]
        if (given := parameters.read_plain(command, words, interspersed)) is not None:
            read = theirs.make_context(name, list(words)).params
            lists = {k: list(v) or None for k, v in read.items() if isinstance(v, tuple | list)}
            assert defaults | given == read | lists, words
            plain += 1
    assert plain > 100


def test_a_plain_call_imports_no_typer(project):
    project.with_header()
    traced = [sys.executable, "-X", "importtime", "-m", "kcache"]
    imported = project.run("build", "k.cu", "--arch", "90", "-j1", "-DN=1", program=traced).stderr
    assert "kcache.api" in imported and "typer" not in imported
