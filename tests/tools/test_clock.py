"""`__DATE__` and `__TIME__` are true, and an entry that uses one hits only while it holds."""

import re
import shutil
import sys
import time

import pytest
from cupy_programs import python
from support import REPOSITORY, counts, released

BACKENDS = ["nvrtc", pytest.param("nvcc", marks=pytest.mark.nvcc)]
DAY = 86400
SHOW = "__device__ char shown[] = %s;\n"
EAST, WEST = "EAST-14", "WEST+12"  # these time zones never have the same date


def built(project, *flags, **env):
    """Build k.cu, and return whether it was cached, and the text in its array."""
    build = ("build", "k.cu", "--arch=compute_90", *flags)
    is_cached = project.json(*build, env=env)["cached"] == 1
    ptx = project.run(*build, "-q", "-o", "-", env=env).stdout
    return is_cached, bytes(map(int, re.search(r"= \{(.*)\}", ptx)[1].split(","))).rstrip(b"\0")


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fixed_time_hits_while_what_the_kernel_shows_of_it_holds(project, backend):
    project.write({"k.cu": '#include "v.h"', "v.h": SHOW % "__DATE__"})
    dates = [built(project, f"--backend={backend}", SOURCE_DATE_EPOCH=n) for n in (1, 2, DAY)]
    assert dates == [(False, b"Jan  1 1970"), (True, b"Jan  1 1970"), (False, b"Jan  2 1970")]
    project.write({"v.h": "#define JOIN(a, b) a##b\n" + SHOW % "JOIN(__TI, ME__)"})
    times = [built(project, f"--backend={backend}", SOURCE_DATE_EPOCH=n) for n in (1, 2)]
    assert times == [(False, b"00:00:01"), (False, b"00:00:02")]
    assert not project.json("verify", "--rebuild")["problems"]


def test_a_comment_about_the_time_costs_no_hit(project):
    project.write({"k.cu": "// __TIME__\n/* __DATE__ */" + SHOW % '"//ERROR"'})
    assert [built(project, SOURCE_DATE_EPOCH=n)[0] for n in (0, DAY + 1)] == [False, True]


@pytest.mark.long
@pytest.mark.parametrize("clients", ["cupy", "native"])
def test_a_program_gets_its_own_date_and_time(project, clients):
    pytest.importorskip("cupy")
    source = SHOW % "__DATE__"
    app = python(f"print(re.findall(rb'[A-Z].. [ 1-3][0-9] 2...', nvrtc({source!r})))")
    stock = {
        TZ: project.run(*app[2:], program=[sys.executable], env={"TZ": TZ}) for TZ in (EAST, WEST)
    }
    assert stock[EAST].stdout != stock[WEST].stdout
    for zone in (EAST, WEST, EAST):
        env = {"TZ": zone, "KCACHE_CLIENTS": clients}
        assert project.run("run", *app, env=env).stdout == stock[zone].stdout
    app = python(f"print(re.findall(rb'..:..:..', nvrtc({SHOW % '__TIME__'!r}))[0].decode())")
    entries, started = len(project.entry_files()), int(time.time())
    shown = project.run("run", *app, env={"TZ": "UTC", "KCACHE_CLIENTS": clients}).stdout.strip()
    assert shown in [
        time.asctime(time.gmtime(n))[11:19] for n in range(started, int(time.time()) + 1)
    ]
    assert len(project.entry_files()) == entries


def test_warm_says_that_such_a_kernel_will_miss(project):
    project.with_header()
    project.write({"k.cu": SHOW % "__DATE__"})
    assert "set SOURCE_DATE_EPOCH" in project.run("warm", "--strict", status=1).stderr
    assert "was left as it was" in project.run("warm", "--pin=v1", status=1).stderr
    project.run("warm", "--pin=v1", "--strict", env={"SOURCE_DATE_EPOCH": 0})


def test_an_entry_of_0_3_0_hits_only_at_the_time_zero(project):
    project.with_header()
    project.write({"k.cu": '#include "v.h"', "v.h": SHOW % "__DATE__"})
    old = released("0.3.0")
    shutil.copytree(REPOSITORY / "kcache/lib", "../kcache-0.3.0/kcache/lib")
    project.run("warm", env=old)
    assert counts(project.json("warm", "--check", env={"SOURCE_DATE_EPOCH": 0})) == (0, 1, 0)
    assert "__DATE__ was 1970-01-01" in project.run("warm", "--check", status=1).stdout
