"""The manual's tutorials do what they say, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import KCACHE, REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]


def as_pattern(shown):
    """Return a pattern for a command's output. `...` stands for any text, and more may follow."""
    pieces = (r"\s+".join(map(re.escape, piece.split())) for piece in shown.split("..."))
    return "(?s)" + ".*".join(pieces)


@pytest.mark.parametrize(
    "name",
    [
        "no-gpu",
        pytest.param("cupy", marks=pytest.mark.gpu),
        pytest.param("pytorch", marks=pytest.mark.frameworks("torch")),
        pytest.param("jax", marks=pytest.mark.frameworks("jax")),
    ],
)
def test_a_tutorial(project, name):
    """Save each block that follows a file's name, and type each command into one shell."""
    page = (REPOSITORY / f"docs/tutorials/{name}.md").read_text()
    if "KCACHE_REMOTE" in page:
        pytest.importorskip("obstore")
    shutil.copytree(REPOSITORY / "examples", "examples")
    project.write(dict(re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", page, re.S)))
    blocks = "".join(re.findall(r"```console\n(.*?)```", page, re.S))
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", blocks, re.M)
    script = f'set -e; kcache() {{ {" ".join(KCACHE)} "$@"; }}\n'
    script += "".join(f"{command}\necho -e '\\f'\n" for command, _ in steps)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell = project.run("-c", script, program=["bash"], env=path, stderr=subprocess.STDOUT)
    assert len(steps) > 5
    for (command, shown), printed in zip(steps, shell.stdout.split("\f\n")[:-1], strict=True):
        assert re.search(as_pattern(shown), printed), f"$ {command}\n{printed}"


def test_each_link_leads_to_a_file_and_a_heading():
    def headings(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [(page, x) for page in PAGES for x in re.findall(r"\]\(([^)\s]+)\)", page.read_text())]
    assert len(links) > 100
    for page, link in links:
        file, _, heading = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not heading or heading in headings(target)), (page.name, link)
