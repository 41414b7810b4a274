import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    ENDLESS,
    KERNEL,
    REPOSITORY,
    A,
    B,
    counts,
    finish,
    is_running,
    nvrtc_library,
    value_in,
    wait_until,
)

import kcache
from kcache.cache.resolver import Resolver
from kcache.clients.cupy import installation
from kcache.service import capacity
from kcache.tools import binaries as binary

DIVIDES = 'extern "C" __global__ void k(float* x) { x[0] = x[1] / x[2]; }'
ENCODINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.short
def test_the_examples_build_once(project):
    manifest = REPOSITORY / "examples/kcache.toml"
    assert counts(project.json("warm", manifest)) == (8, 0, 0)
    assert counts(project.json("warm", manifest)) == (0, 8, 0)
    assert (project.store / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d17")


@pytest.mark.parametrize("cupy_defaults", [True, False])
def test_code_is_that_of_plain_nvrtc(project, cupy_defaults):
    options = ["-arch=sm_80", *(["-ftz=true"] * cupy_defaults)]
    call = {"source": DIVIDES, "name": "k.cu", "options": options, "emit": "cubin", "headers": {}}
    oracle = [sys.executable, REPOSITORY / "tests/differential/bare_nvrtc.py", nvrtc_library()]
    answer = subprocess.check_output(oracle, input=json.dumps(call | {"cwd": "/"}), text=True)
    plain = bytes.fromhex(json.loads(answer)["binary"])
    ours = project.build(DIVIDES, "sm_80", options=["-ftz=false"], cupy_defaults=cupy_defaults)
    assert binary.code(ours.binary) == binary.code(plain)
    assert binary.code(plain)[".text.k"]


@pytest.mark.parametrize(
    ("arguments", "arch", "start"),
    [
        ("--arch 9.0", "sm_90", b"\x7fELF"),
        ("--arch sm_90a", "sm_90a", b"\x7fELF"),
        ("--arch compute_80", "compute_80", b"//"),
        ("--arch 80 --emit ptx", "compute_80", b"//"),
        ("--arch 80 --emit ltoir", "compute_80", b"\xed\x43\x4e\x7f"),
    ],
)
def test_outputs(project, arguments, arch, start):
    project.write({"k.cu": KERNEL})
    (kernel,) = project.json("build", "k.cu", "-DV=1", "-o", "out", *arguments.split())["kernels"]
    assert kernel["arch"] == arch and Path("out").read_bytes().startswith(start)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.long
def test_files_as_editors_save_them_give_the_same_binary(project, encoding):
    files = {"k.cu": f'// café\n#include "v.h"{KERNEL}', "v.h": f"// naïve\n#define V \\\n {A}\n"}
    folder = "my [kernels] é"
    project.write(files | {f"{folder}/{n}": ENCODINGS[encoding](t) for n, t in files.items()})
    manifest = f'[[kernel]]  # café\nsource = {json.dumps(f"{folder}/*.cu")}\narch = "sm_90"\n'
    project.write({"kcache.toml": ENCODINGS[encoding](manifest)})
    with kcache.Cache("other-store") as cache:
        (outcome,) = cache.warm()
    assert outcome.binary == project.build().binary


def test_reasons_name_what_changed(project):
    project.with_header()
    assert project.build().reason == "new"
    project.with_header(B)
    assert project.build().reason == "header v.h changed"
    assert project.build(arch="sm_80").reason == "target sm_80 is not built, only sm_90"
    assert project.build(defines={"N": 1}).reason == "option -DN=1 added"
    project.write({"k.cu": '#include "v.h"\n' + KERNEL})
    assert project.build().reason == "source k.cu changed"


def test_check_builds_nothing(project):
    project.with_header()
    assert project.json("warm", "--check", status=1)["kernels"][0]["status"] == "missing"
    assert not project.store.exists()
    project.run("warm")
    project.run("warm", "--check")
    project.with_header(B)
    assert "header v.h changed" in project.run("warm", "--check", "-q", status=1).stdout
    assert len(project.keys()) == 1


def test_warnings_are_shown_when_built_and_kept(project):
    project.write({"k.cu": "__global__ void k() { int unused; }"})
    assert "never referenced" in project.run("build", "k.cu", "--arch=90").stderr
    assert project.run("build", "k.cu", "--arch=90").stderr == ""
    log = project.run("inspect", "k", "--log").stdout
    assert "never referenced" in log and "ptxas" not in log


@pytest.mark.parametrize(
    ("content", "arguments", "status", "said"),
    [
        ("\n\nint x = [bold]y;", "", 1, "k.cu(3): error"),
        ("#include <stdio.h>", "", 1, "NVRTC has no host headers"),
        ("#include <curand_kernel.h>", "--no-cupy-defaults", 1, "package nvidia-curand"),
        ('#include "huge.cu"', "", 1, "huge.cu is larger than the limit"),
        ('#include "binary.h"', "", 1, "binary.h holds a NUL byte"),
        ('#include "fifo"', "", 1, 'cannot open source file "fifo"'),
        ("", "--option=--nonsense", 1, "unrecognized option"),
        ("", "--name-expression=f<1>", 1, '"f" is undefined'),
        (b"\x7fELF\2\1\0\0\0", "", 2, "k.cu holds a NUL byte"),
        ("", "fifo", 2, "fifo: Is a pipe"),
        ("", ".", 2, "Is a directory"),
        ("", "absent.cu", 2, "absent.cu: No such file"),
        ("", "huge.cu", 2, "limit of 64 MiB"),
        ("", "--arch=sm_99", 2, "sm_80, sm_86"),
        ("", "--arch=sm_80a", 2, "no target sm_80a"),
        ("", "--option=--time=out.csv", 2, "can't be cached"),
        ("", "--option=-arch=sm_80", 2, "--arch"),
        ("", "-D 1x", 2, "name of a macro"),
        ("", "--arch=80 -o out", 2, "one binary"),
        ("", "-o k.cu", 2, "overwrite the source"),
        ("", "--nonsense", 2, "kcache build --help"),
    ],
)
def test_errors(project, content, arguments, status, said):
    project.write({"k.cu": content, "binary.h": b"int\0x;", "huge.cu": ""})
    os.mkfifo("fifo")
    os.truncate("huge.cu", 1 << 33)
    result = project.run("build", "k.cu", "--arch=90", "--json", *arguments.split(), status=status)
    assert said in result.stderr
    assert result.stdout.count("\n") == 1 and '"error": "' in result.stdout


def test_no_target_and_no_gpu(project):
    project.write({"k.cu": ""})
    result = project.run("build", "k.cu", env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    assert "--arch" in result.stderr


def test_without_cuda_packages(project):
    project.with_header()
    project.build()
    script = (
        "import sys; from kcache.clients.cupy import installation as t;"
        "from kcache.__main__ import main;"
        "t._library_to_load = lambda *_: ''; sys.modules.update(cupy=None, cuda=None); main()"
    )
    bare = {"program": [sys.executable, "-c", script]}
    assert counts(project.json("warm", **bare)) == (0, 1, 0)
    assert "cuda12" in project.run("warm", "--arch=80", status=1, **bare).stderr
    assert project.json("inspect", "k", **bare)["entries"][0]["state"] == "unknown"
    assert project.json("prune", "--stale", **bare)["removed"] == 0
    assert (
        len(project.json("list", **bare)["entries"])
        == project.json("stats", **bare)["entries"]
        == 1
    )
    assert "no NVRTC" in project.run("verify", "--rebuild", **bare).stdout


def test_a_hit_loads_no_compiler_and_import_stays_light(project):
    project.with_header()
    project.build()
    script = """if True:
        import sys, kcache
        assert kcache.Cache().warm()[0].status == "cached"
        assert "libnvrtc" not in open("/proc/self/maps").read()
        print(*sys.modules)
    """
    loaded = project.run("-c", script, program=[sys.executable]).stdout.split()
    packages = {name.partition(".")[0] for name in loaded if name[0] != "_"}
    needed = {"kcache", "platformdirs", "cuda", "msgspec", "typing_extensions", "sitecustomize"}
    assert packages - sys.stdlib_module_names <= needed
    layers = {name.split(".")[1] for name in loaded if name.startswith("kcache.")}
    assert not layers & {"service", "admin", "cli", "run"}


@pytest.mark.short
def test_ctrl_c_stops_the_workers_and_keeps_what_was_built(project, tmp_path):
    project.write({"endless.cu": ENDLESS, "k.cu": f"#define V {A}{KERNEL}"})
    (tmp := tmp_path / "tmp").mkdir()
    process = project.start("build", "k.cu", "endless.cu", "--arch=90", "-j2", env={"TMPDIR": tmp})
    assert process.stdout.readline().startswith("built")
    workers = wait_until(project.workers)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert not any(map(is_running, workers)) and not os.listdir(tmp)
    assert value_in(project.build().binary) == A and len(project.json("list")["entries"]) == 1


@pytest.mark.short
def test_a_terminal_gets_a_progress_bar_and_a_pipe_none(project):
    project.with_matrix(3)
    master, slave = pty.openpty()
    process = project.start("warm", stdout=slave, stderr=slave, env={"TERM": "xterm"})
    os.close(slave)
    shown = b""
    with suppress(OSError):
        while data := os.read(master, 4096):
            shown += data
    assert process.wait() == 0 and b"3/3" in shown
    piped = project.run("warm", "--arch=80")
    assert piped.stderr == "" and "\x1b" not in piped.stdout


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/cpu.max": "50000 100000"},
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(700 << 20)},
        {"proc/meminfo": "MemAvailable: 100000 kB"},
        {
            "proc/self/cgroup": "4:memory:/job/step",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": str(8 << 30),
            "sys/fs/cgroup/memory/job/memory.stat": f"rss 0\ntotal_rss {7 << 30}",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_limits_bound_the_workers(project, files):
    assert capacity.workers(8, project.root) == 8
    project.write(files)
    assert capacity.workers(8, project.root) == 1


def test_likely_slips_get_a_warning(project):
    project.write({"k.cu": "template <int> __global__ void k() {}"})
    said = project.run("build", "k.cu", "--arch=90", "--option=-DA=1 -DB=2").stderr
    assert "holds no kernel" in said and "taken as one macro" in said


def test_a_listed_kernel_counts_as_built_even_if_it_is_slower_to_start_than_its_extra(
    project, monkeypatch
):
    """With NVRTC 12.0, `warm` also builds each kernel without the folders that CuPy lacks."""
    folders, build, last = installation.folders, Resolver.build, (str(project.root),)

    def late_if_listed(resolver, job, *rest):
        time.sleep(job.context.search[-1:] == last)
        return build(resolver, job, *rest)

    monkeypatch.setattr(installation, "folders", lambda *x: folders(*x)._replace(for_files=last))
    monkeypatch.setattr(Resolver, "build", late_if_listed)
    project.with_header()
    with kcache.Cache() as cache:
        assert [outcome.status for outcome in cache.warm(jobs=2)] == ["built"]
