"""Recordings: how they are written, and how they are read back."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
from cupy_programs import PRELUDE, python
from freshness_cases import IS_A, IS_B
from support import (
    KERNEL,
    REPOSITORY,
    A,
    B,
    counts,
    read_entry,
    records_in,
    value_in,
    write_records,
)

import kcache
from kcache.clients.cupy.client import CupyClient
from kcache.inputs.recording import jsonl, reader, schema
from kcache.util.logs import DeploymentWarnings

SOURCE = '#include "v.h"' + KERNEL


@pytest.mark.short
def test_child_processes_and_forks_share_one_recording(project):
    project.write({"rank.py": PRELUDE + f"""
import multiprocessing
def work(n):
    raw_module("#define V %d" % n + {KERNEL!r})
work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(work, [3, 1, 2, 0])
work(4)
"""})  # fmt: skip
    ranks = f"for n in 1 2 3; do {sys.executable} rank.py & done; wait"
    project.run("run", "--record=r.jsonl", "--", "sh", "-c", ranks)
    first = Path("r.jsonl").read_text()
    assert len(first.splitlines()) == 2 + 5 and len(project.keys()) == 5
    assert "sm_90" not in first and "/" not in first
    project.run("run", "--record=r.jsonl", "--", sys.executable, "rank.py")
    assert Path("r.jsonl").read_text() == first


@pytest.mark.long
def test_recording_merges_and_survives_a_killed_writer(project):
    project.run("run", "--record=r.jsonl", *python(f"raw_module({IS_A + KERNEL!r})"))
    torn = """open("r.jsonl", "a").write('{"name": "torn", "sou')\n"""
    body = f"{torn}raw_module({IS_B + KERNEL!r})\n{torn}import os; os.kill(os.getpid(), 9)"
    project.run("run", "--record=r.jsonl", *python(body), status=-9)
    assert counts(project.json("warm", "r.jsonl", "--arch=80,90")) == (2, 2, 0)


@pytest.mark.long
def test_a_recording_replays_in_another_environment_and_folder(project, tmp_path):
    package = PRELUDE + f"""
import os
here = os.path.dirname(__file__)
raw_module('#line 1 "%s/k.cu"\\n#include "local.h"\\n' % here + {SOURCE!r}, "-I" + here, "-Iinc")
"""  # fmt: skip
    project.write({"inc/local.h": "", "../one/site-packages/pkg/__init__.py": package})
    project.write({"../one/site-packages/pkg/v.h": IS_A})

    def environment(name):
        paths = [str(tmp_path / name / "site-packages"), os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "KCACHE_DIR": tmp_path / f"{name}-store",
        }

    recorded = project.run(
        "run", "--record=r.jsonl", *python("import pkg", ""), env=environment("one")
    )
    assert "warning" not in recorded.stderr and str(tmp_path) not in Path("r.jsonl").read_text()
    (tmp_path / "one").rename(tmp_path / "two")
    moved = shutil.copytree(project.root, tmp_path / "moved")
    shutil.rmtree("inc")
    (tmp_path / "two/site-packages/pkg/v.h").write_text(IS_B)  # headers are read when warming
    project.run("warm", moved / "r.jsonl", "--arch=90", env=environment("two"))
    project.run("run", "--frozen", *python("import pkg", ""), env=environment("two"), cwd=moved)
    assert value_in(read_entry(next(tmp_path.glob("two-store/v2/entries/*/*/*"))).binary) == B


def test_a_folder_elsewhere_warns_and_is_given_to_warm(project, tmp_path):
    project.write({"../far/v.h": IS_A})
    result = project.run(
        "run", "--record=r.jsonl", *python(f"raw_module({SOURCE!r}, '-I{tmp_path}/far')")
    )
    assert "-I" in result.stderr and "far" not in Path("r.jsonl").read_text()
    project.run("warm", "r.jsonl", "--arch=90", status=1)
    assert counts(project.json("warm", "r.jsonl", "--arch=90", "-I../far")) == (0, 1, 0)


def write_recording(*lines, version=1):
    lines = [{"format": "kcache-recording", "version": version}, *lines]
    Path("r.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    "option",
    [
        "--time=out",
        "--create-pch=out",
        "-Xptxas=--output-file=out",
        "-Xcudafe=--list=out",
        "-Xnvvm=out",
    ],
)
def test_a_recordings_options_write_no_file(project, option):
    write_recording({"source": "", "options": [option]})
    project.run("warm", "r.jsonl", "--arch=90", status=2)
    assert os.listdir() == ["r.jsonl"]


def test_a_recording_runs_no_package_and_names_another_cupy(project):
    project.write({"lib/pkg/__init__.py": "open('ran', 'w')", "lib/pkg/v.h": IS_A})
    write_recording({"cupy": "1.0"}, {"source": SOURCE, "include": ["package:pkg"]})
    path = os.pathsep.join(filter(None, ["lib", os.environ.get("PYTHONPATH")]))
    result = project.run("warm", "r.jsonl", "--arch=90", "-q", env={"PYTHONPATH": path})
    assert "recorded with CuPy 1.0" in result.stderr and not Path("ran").exists()
    assert value_in(read_entry(project.entry_files()[0]).binary) == A


def test_recording_never_overwrites_another_file(project):
    project.write({"app.py": "print(1)\n"})
    project.run("run", "--record=app.py", "--", "true", status=2)
    assert Path("app.py").read_text() == "print(1)\n"
    write_recording({"source": ""}, version=99)
    assert "upgrade" in project.run("warm", "r.jsonl", status=2).stderr


def test_malformed_recordings_are_refused_clearly(project):
    rng = random.Random(5)
    keys = [
        "source",
        "name",
        "options",
        "include",
        "headers",
        "emit",
        "file",
        "cupy",
        "cupy_headers",
        *("packages", "hashes", "verdict", "home", "target", "count", "why", "seconds", "after"),
    ]
    values = [
        "",
        "x",
        "\0",
        "package:",
        1,
        None,
        True,
        [],
        ["-D"],
        [1],
        ["package:\0"],
        {},
        {"a": 1},
        {"\0": "", "package:\0": "", "./": "/"},
    ]
    accepted, profile = 0, CupyClient().profile
    for _ in range(600):
        write_recording({"source": ""} | {rng.choice(keys): rng.choice(values) for _ in range(2)})
        try:
            path = os.path.abspath("r.jsonl")
            accepted += len(reader.specs(jsonl.read(path), path, profile, DeploymentWarnings()))
        except kcache.UsageError as error:
            assert "r.jsonl" in str(error)
    assert 0 < accepted < 300


def test_a_debug_kernel_with_a_relative_line_replays_in_place(project):
    program = python(f"""raw_module('#line 1 "k.cu"\\n' + {IS_A + KERNEL!r}, "-lineinfo")""")
    assert "paths are inputs" in project.run("run", "--record=r.jsonl", *program).stderr
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new")
    project.run("run", "--frozen", "--cache-dir=new", *program)


def test_a_stored_recording_with_a_target_and_a_name_still_covers_its_program(project):
    """Users have such files, so never regenerate this fixture."""
    project.run("warm", REPOSITORY / "tests/fixtures/targets-and-names.kcache.jsonl", "--arch=90")
    body = 'nvrtc("__device__ int specific = __CUDA_ARCH_SPECIFIC__;", "-arch=sm_90a")\n'
    body += 'nvrtc("namespace { __global__ void k() {} }", "-dc", filename=%r)'
    project.run("run", "--frozen", *python(body % "named.cu"))
    renamed = project.run("run", "--frozen", *python(body % "other.cu"), status=None)
    assert "frozen" in renamed.stderr


def test_warm_starts_with_the_kernel_that_took_longest_when_it_was_recorded(project):
    times = {"a": {}, "b": {"seconds": 4}, "c": {"seconds": 10**400}, "d": {"seconds": 9}}
    lines = [{"name": k, "source": f"#define V {ord(k)}{KERNEL}"} | v for k, v in times.items()]
    write_records("r.jsonl", lines)
    project.run("warm", "r.jsonl", "--arch=90", "-j1")
    built = sorted(map(read_entry, project.entry_files()), key=lambda entry: entry.built.time)
    assert [entry.name for entry in built] == list("cdba")


@pytest.mark.long
def test_a_slow_kernel_is_recorded_with_its_time_once(project):
    each = 'extern "C" __global__ void k%d(double* p) { *p = sin(*p) + tgamma(p[%d]); }'
    slow = "".join(each % (n, n) for n in range(200))
    program = python(f"nvrtc({slow!r}); nvrtc({IS_A + KERNEL!r})")
    project.run("run", "--record=r.jsonl", *program)
    longest = max(read_entry(path).built.seconds for path in project.entry_files())
    times = {r["source"]: r.get("seconds") for r in records_in("r.jsonl") if "source" in r}
    assert times == {slow: round(longest), IS_A + KERNEL: None}

    edited = Path("r.jsonl").read_text().replace('"seconds": ', '"seconds": 7')
    Path("r.jsonl").write_text(edited)
    project.run("run", "--record=r.jsonl", *program)
    assert Path("r.jsonl").read_text() == edited


def record(project, names):
    """Record kernels with these one-letter names, and return the names in the program's order."""
    sources = [IS_A + KERNEL.replace("void k", f"void {name}") for name in names]
    project.run("run", "--record=r.jsonl", *python(f"for each in {sources!r}: nvrtc(each)"))
    in_order = schema.in_program_order(jsonl.read("r.jsonl"))
    return "".join(each["name"][0] for each in in_order if "source" in each)


def test_a_new_kernel_takes_its_place_in_the_order_and_changes_no_other_line(project):
    assert record(project, "zmb") == "zmb"
    before = Path("r.jsonl").read_text().splitlines()
    assert record(project, "azmcb") == "azmbc"
    after = Path("r.jsonl").read_text().splitlines()
    assert [line for line in after if line in before] == before and len(after) == len(before) + 2


def test_a_recording_of_an_earlier_release_gains_its_order_when_it_is_recorded_again(project):
    record(project, "zmb")
    lines = [schema.HEADER, *(schema.without(each, "after") for each in jsonl.read("r.jsonl"))]
    Path("r.jsonl").write_bytes(b"".join(map(jsonl.encoded, lines)))
    assert record(project, "zmb") == "zmb"


def test_any_chains_give_each_record_once_and_after_its_predecessor():
    rng = random.Random(24)
    for _ in range(300):
        records = [{"source": str(number)} for number in range(rng.randrange(9))]
        choices = [*map(schema.short_identity, records), schema.START, "deleted", None]
        for each in records:
            each |= schema.without_empty_fields(after=rng.choice(choices))
        in_order = schema.in_program_order(records)
        assert sorted(in_order, key=records.index) == records
        chain = [{"source": "0", "after": schema.START}]
        for number in range(1, len(records)):
            chain.append({"source": str(number), "after": schema.short_identity(chain[-1])})
        assert schema.in_program_order(rng.sample(chain, len(chain))) == chain
