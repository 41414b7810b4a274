"""Compare each of kcache's answers, hit or miss, with bare NVRTC's.

For a long run: pytest tests/differential -n auto --lookups 20000 --seed 7
"""

import json
import os
import random
import re
import signal
import struct
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from projects import Project
from support import KCACHE, is_running, nvrtc_library, wait_until

import kcache

HERE = Path(__file__).parent
STEPS = 10  # in the life of one project
# The share of all lookups that goes through each client. Half use precompiled headers.
SHARES = {"build": 0.1, "library": 0.25, "drop-in": 0.35, "native": 0.3}
LOOKUPS_IN_A_PART = 500  # a long run is cut up, so that it can use every core


def pytest_generate_tests(metafunc):
    total, parts = metafunc.config.getoption("lookups"), []
    for way, share in SHARES.items():
        lookups = round(total * share / 2)
        for start in range(0, lookups, LOOKUPS_IN_A_PART):
            parts.append((way, start, min(LOOKUPS_IN_A_PART, lookups - start)))
    metafunc.parametrize(("way", "start", "lookups"), parts)


@contextmanager
def serving(*command):
    """Yields a function that has the command answer a call."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:

        def ask(call):
            print(json.dumps(call), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            return answer["binary"] and bytes.fromhex(answer["binary"]), answer["log"]

        yield ask


def call_of(project, source, name, targets, headers):
    folders = [f"-I{project.from_cwd(folder)}" for folder in project.folders]
    is_real = any(target.startswith("sm_") for target in targets)
    return {
        "source": source,
        "name": name,
        "options": [*folders, *project.options, *(f"-arch={target}" for target in targets)],
        "emit": "cubin" if is_real else "ptx",
        "headers": headers,
        "cwd": str(project.root / project.cwd),
    }


def through_the_drop_in(project, cupy):
    for path, source in project.sources.items():
        names = [
            project.from_cwd(path),
            str(project.root / path),
            "",
            f"/nowhere/{Path(path).name}",
        ]
        name = project.rng.choice(names)
        call = call_of(project, source, name, project.targets, {})
        if name in names[2:] and project.targets[-1] == "sm_90":  # through compile_using_nvrtc
            call["options"].append("--device-as-default-execution-space")
        yield call, cupy(call), True


def through_the_c_library(project, served):
    """Answer calls with the oracle's own program, run under `kcache run`."""
    for path, source in project.sources.items():
        name = project.rng.choice([project.from_cwd(path), str(project.root / path), ""])
        call = call_of(project, source, name, project.targets, project.in_memory)
        call["emit"] = project.rng.choice([call["emit"], "ptx"])
        yield call, served(call), True


def through_the_library(project, cache, as_files=False):
    target, cwd = project.targets[0], project.root / project.cwd
    headers = {} if as_files else project.in_memory
    are_strings = not as_files and project.rng.random() < 0.3
    kernels, calls = [], []
    for path, source in project.sources.items():
        name = "/nowhere/string.cu" if are_strings else project.from_cwd(path)
        calls.append(call_of(project, source, name, [target], headers))
        described = {"options": calls[-1]["options"][:-1], "headers": headers}
        described |= {"name": path, "cupy_defaults": False}
        kernels.append(kcache.Kernel(source if are_strings else Path(name), **described))
    os.chdir(cwd)
    for call, outcome in zip(calls, cache.build(*kernels, arch=target, jobs=1), strict=True):
        log = outcome.error.partition("\n")[2] if outcome.error else outcome.log
        yield call, (outcome.binary or None, log), not are_strings


def through_build(project, cache):
    """The command builds, and the library then fetches the binaries from its store."""
    target = project.targets[0]
    options = call_of(project, "", "", [], {})["options"]
    command = [*KCACHE, "build", *map(project.from_cwd, project.sources), f"--arch={target}"]
    command += ["--json", "--no-cupy-defaults", "-j1", *(f"--option={o}" for o in options)]
    said = subprocess.run(command, cwd=project.root / project.cwd, capture_output=True).stdout
    built = [kernel["key"] for kernel in json.loads(said)["kernels"]]
    stored = set(Path(cache.directory).glob("v2/entries/*/*/*"))
    answers = list(through_the_library(project, cache, as_files=True))
    assert [bool(key) for key in built] == [bool(binary) for _, (binary, _), _ in answers]
    assert stored == set(Path(cache.directory).glob("v2/entries/*/*/*"))
    return answers


def with_a_new_compiler_process(project):
    for host in project.hosts():
        with suppress(ProcessLookupError):
            os.kill(host, signal.SIGTERM)
        wait_until(lambda host=host: not is_running(host))


def essence(binary, log, keeps_name, keeps_remarks):
    """Return an answer without the parts that docs/freshness.md says may differ."""
    if binary and binary.startswith(b"\x7fELF"):
        binary = b"".join(sections(binary))
    if binary and not keeps_name:
        binary = re.sub(rb"\d+_(GLOBAL__N_|INTERNAL)_0+_\d+_\w+?_cu_", b"", binary)
        binary = re.sub(rb"\d+_(GLOBAL__N_|INTERNAL)_0+_\d+_default_program_", b"", binary)
    if not keeps_remarks:
        log = re.sub(r"nvrtc: warning: .* followed by .*\n", "", log)
        log = log if binary else ""  # an error also has kcache's hints
    log = re.sub(r"""[^\s"<]*(?:/(?=[\w.]+[("\s)])|\w\.cu|default_program)""", "", log)
    return binary and binary.rstrip(b"\0"), re.sub(r"\w+\.cu", "", log)


def sections(cubin):
    """Return a cubin's symbol names, code and data."""
    (table,), (number, names) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<HH", cubin, 60),
    )
    rows = [struct.unpack_from("<I20xQQ", cubin, table + 64 * n) for n in range(number)]
    for name, offset, size in rows:
        title = cubin[rows[names][1] + name :].partition(b"\0")[0]
        if title.startswith((b".strtab", b".text.", b".nv.constant", b".nv.global.init")):
            yield cubin[offset : offset + size]


@pytest.mark.parametrize("pch", ["pch", "plain"])
def test_every_answer_is_the_compilers(
    project, request, tmp_path, monkeypatch, way, start, lookups, pch
):
    monkeypatch.setenv("KCACHE_PCH", "1" if pch == "pch" else "0")
    seed, tally = request.config.getoption("seed"), Counter()
    oracle = [sys.executable, HERE / "bare_nvrtc.py", nvrtc_library()]
    program, through = {
        "drop-in": ([sys.executable, HERE / "cupy_program.py"], through_the_drop_in),
        "native": (oracle, through_the_c_library),
        "build": (None, through_build),
        "library": (None, through_the_library),
    }[way]
    with (
        serving(*oracle) as bare,
        serving(*[*KCACHE, "run", "--", *program] if program else ["cat"]) as served,
        kcache.Cache() as cache,
    ):
        for number in count():
            rng = random.Random(f"{seed} {way} {pch} {start} {number}")
            made, history = Project(rng, tmp_path / f"project-{number}"), []
            for _ in range(STEPS):
                for call, answer, is_named in through(made, served if program else cache):
                    is_relocatable = {"-dc", "-rdc=true"} & {*call["options"]}
                    keeps = (is_named and is_relocatable, bool(program))
                    story = f"project {number} after {history}: {call | {'source': ''}}"
                    assert essence(*answer, *keeps) == essence(*bare(call), *keeps), story
                    tally["compiled" if answer[0] else "refused"] += 1
                if tally.total() >= lookups:
                    break
                history.append(made.change())
                if pch == "pch" and way != "build" and rng.random() < 0.3:
                    with_a_new_compiler_process(project)  # which reuses the PCH folder
                if not tally["compiled"] or (not answer[0] and rng.random() < 0.3):
                    break  # or most lookups would be of projects that are broken for good
            if tally.total() >= lookups:
                break
    os.chdir(tmp_path)
    stats = project.json("stats")
    tally["hits"], tally["left to NVRTC"] = stats["hits"], sum(stats["bypassed"].values())
    tally["runs that took over headers"] = len(list(tmp_path.glob("cache/*/*.passed")))
    tally["guesses used"] = stats["guesses_used"]
    assert not list(tmp_path.glob("cache/*/*.failed"))
    request.node.user_properties.append(("differential", dict(tally)))
    assert tally["compiled"] > lookups / 4 and tally["hits"] > lookups / 20, tally
