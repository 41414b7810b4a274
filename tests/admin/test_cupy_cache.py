"""The commands that look after CuPy's own cache folder."""

import os
import sys
import time
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, unwrapped


@pytest.mark.long
def test_it_is_measured_and_pruned_and_nothing_else_is(project):
    body = f"for n in range(3): raw_module('#define V %d' % n + {KERNEL!r})"
    project.run(*python(body)[2:], program=[sys.executable])
    folder = Path(os.environ["CUPY_CACHE_DIR"])
    cubins = sorted(folder.iterdir())
    sizes = [path.stat().st_size for path in cubins]
    for days, path in zip((50, 20, 0), cubins, strict=True):
        os.utime(path, (time.time() - days * 86400,) * 2)
    strangers = ["notes.txt", "mine.cubin", f"{'a' * 40}.cubin.bak", f"sub/{'a' * 40}.cubin"]
    project.write({f"{folder}/{name}": "x" for name in strangers})
    (folder / f"{'b' * 40}.cubin").symlink_to(folder / "notes.txt")
    project.build("#define V 1" + KERNEL)
    before = set(folder.rglob("*"))

    measured = project.json("stats")["cupy_cache"]
    assert measured == {"folder": str(folder), "files": 3, "size": sum(sizes)}
    assert all("3 files" in unwrapped(project.run(name).stdout) for name in ("doctor", "stats"))
    assert project.json("prune", "--cupy-cache")["removed"] == 0
    dry = project.run("prune", "--cupy-cache", "--older-than=30d", "--dry-run").stdout
    assert str(cubins[0]) in dry and set(folder.rglob("*")) == before
    assert project.json("prune", "--cupy-cache", "--older-than=30d")["freed_bytes"] == sizes[0]
    project.run("prune", "--cupy-cache", f"--max-size={sizes[2]}B")
    assert set(folder.rglob("*")) == before - set(cubins[:2])
    project.run("prune", "--cupy-cache", "--stale", status=2)
    assert project.run("prune", "--cupy-cache", "--all", "-q").stdout == ""
    assert set(folder.rglob("*")) == before - set(cubins) and len(project.keys()) == 1
