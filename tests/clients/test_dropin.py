"""The drop-in, recordings and frozen runs, as far as they can be shown with no GPU."""

import json
import os
import pickle
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import typer
from cupy_programs import OTHER_CUPYS, PRELUDE, cupy_environment, python
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, counts, finish, nvrtc_identity, value_in

import kcache
from kcache.__main__ import plain_run
from kcache.cli.app import app
from kcache.inputs import recording
from kcache.model import entryfile
from kcache.tools import binaries as binary
from kcache.tools.nvrtc import options

SOURCE = '#include "v.h"' + KERNEL
SPY = """
import pickle
calls, real = [], compiler._NVRTCProgram.compile
def spy(program, options=(), log_stream=None):
    result = real(program, options, log_stream)
    if program.src:
        calls.append((program.src, options, result[0]))
        pickle.dump(calls, open("stock.pickle", "wb"))
    return result
compiler._NVRTCProgram.compile = spy
"""


@pytest.mark.parametrize("cupy_path", ["", *OTHER_CUPYS])
@pytest.mark.short
def test_nvrtc_gets_what_this_cupy_would_give_it(project, cupy_path):
    env = cupy_environment(cupy_path)
    project.write({"k.cu": SOURCE, "inc/v.h": IS_A})
    body = f"raw_module({SOURCE!r}, ' -Iinc', '-DN=1')\n"
    body += f"raw_module({SOURCE!r}, '-Iinc', '-std=c++17', prepend_cupy_headers=True)\n"
    body += f"raw_module({SOURCE!r}, '-Iinc', '--fmad=false', '-w', translate_cucomplex=True)\n"
    project.run(*python(SPY + body)[2:], program=[sys.executable], env=env)
    project.run("run", *python(body), env=env)

    entries = [entryfile.decode(path.read_bytes()) for path in project.entry_files()]
    calls = pickle.loads(Path("stock.pickle").read_bytes())
    assert len(entries) == len(calls) == 3
    for entry, (source, given, stock) in zip(
        sorted(entries, key=lambda e: e.built.time), calls, strict=True
    ):
        request, parsed = entry.inputs.request, options.parse(given)
        assert (request.source, request.options) == (source, parsed.options)
        assert (request.arch,) == parsed.targets
        assert entry.built.site.search == tuple(map(os.path.abspath, parsed.folders))
        assert entry.built.site.own_folders == (os.path.abspath("inc"),)
        assert binary.code(entry.binary) == binary.code(stock)

    # A file gets the same, though CuPy is not asked.
    (built,) = project.json(
        "build", "k.cu", "-Iinc", "-DN=1", "--arch=90", "--cache-dir=s", env=env
    )["kernels"]
    site = entryfile.decode(next(Path("s").rglob(built["key"])).read_bytes()).built.site
    assert site.search == tuple(map(os.path.abspath, options.parse(calls[0][1]).folders))
    project.run("run", "--frozen", "--cache-dir=s", *python(body.splitlines()[0]), env=env)


def test_errors_logs_and_lowered_names_are_cupys(project):
    body = """
import io
try:
    raw_module("wrong;")
except compiler.CompileException as error:
    print(error.source, "(1): error" in str(error))
log = io.StringIO()
source = "template <int> __global__ void k() { int unused; }"
print(compiler.compile_using_nvrtc(source, arch="90", name_expressions=["k<1>"], log_stream=log)[1])
print("never referenced" in log.getvalue(), "ptxas" in log.getvalue())
"""
    stock = project.run(*python(body)[2:], program=[sys.executable]).stdout
    assert (
        project.run("run", *python(body)).stdout
        == stock
        == project.run("run", *python(body)).stdout
    )
    assert project.json("stats")["hits"] == 1


def test_cupys_switches_for_debug_and_ptx(project):
    env = {"CUPY_COMPILE_WITH_PTX": 1, "CUPY_CUDA_COMPILE_WITH_DEBUG": 1}
    project.run("run", *python(f"raw_module({IS_A + KERNEL!r})"), env=env)
    (entry,) = project.json("inspect", "k")["entries"]
    assert (entry["emit"], entry["arch"]) == ("ptx", "compute_90") and "--device-debug" in entry[
        "options"
    ]


def test_lto_ir_as_cupyx_jit_asks_for_it(project):
    body = "program = compiler._NVRTCProgram('__device__ int f() { return 1; }', method='lto')\n"
    body += "print(program.compile(('-dlto', '-arch=compute_90'))[0][:4])"
    assert project.run("run", *python(body)).stdout == "b'\\xedCN\\x7f'\n"
    assert [entry["emit"] for entry in project.json("list")["entries"]] == ["ltoir"]


def test_a_kernel_that_does_not_compile_is_not_recorded(project):
    project.run("run", "--record=r.jsonl", *python("raw_module('wrong;')"), status=None)
    assert "wrong" not in Path("r.jsonl").read_text()


def test_entries_are_named_for_kernel_and_caller(project):
    source = 'extern "C" __global__ void __launch_bounds__(64) blur(int* x) {}'
    project.write({"filters.py": f"{PRELUDE}\nraw_module({source!r})", "app.py": "import filters"})
    project.run("run", "--", sys.executable, "app.py")
    assert [entry["name"] for entry in project.json("list")["entries"]] == ["blur@filters"]


@pytest.mark.short
def test_frozen_names_the_kernel_and_the_reason(project):
    project.write({"inc/v.h": IS_A})
    program = python(f"raw_module({SOURCE!r}, '-Iinc')")
    project.run("run", *program)
    project.run("run", "--frozen", *program)
    project.write({"inc/v.h": IS_B})
    failed = project.run("run", *program, env={"KCACHE_FROZEN": 1}, status=None)
    assert failed.returncode == 1 and "FrozenMissError" in failed.stderr
    assert "k@main for sm_90" in failed.stderr and "header inc/v.h changed" in failed.stderr
    project.with_header()
    assert counts(project.json("warm", env={"KCACHE_FROZEN": 1}))[2] == 0


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("raw_module(source, '-dc')", "device linking"),
        ("raw_module(source, '-I-')", "options"),
        ("compiler.compile_using_nvcc(source, arch='90')", "nvcc"),
    ],
)
def test_what_is_left_to_cupy_is_counted_and_stopped_when_frozen(project, call, reason):
    failed = project.run(
        "run", "--frozen", *python(f"source = {IS_A + KERNEL!r}\n{call}"), status=None
    )
    assert failed.returncode == 1 and f"by itself ({reason})" in failed.stderr
    assert project.json("stats")["bypassed"] == {reason: 1}


def test_an_unrecognised_cupy_is_left_alone(project):
    body = "del compiler.compile_using_nvcc\nimport kcache; kcache.install()\n"
    arguments = python(body + f"raw_module({IS_A + KERNEL!r})")[2:]
    assert "does not recognise" in project.run(*arguments, program=[sys.executable]).stderr
    assert project.json("stats")["bypassed"] == {"unknown CuPy": 1} and not project.keys()
    frozen = project.run(
        *arguments, program=[sys.executable], env={"KCACHE_FROZEN": 1}, status=None
    )
    assert frozen.returncode == 1


@pytest.mark.parametrize("flag", ["--frozen", "--record=r.jsonl"])
@pytest.mark.parametrize("arguments", [("-c", "pass"), ("-I", "-c", "import cupy")])
def test_checking_nothing_is_a_failure(project, flag, arguments):
    assert (
        "no process" in project.run("run", flag, "--", sys.executable, *arguments, status=1).stderr
    )


def test_run_keeps_sitecustomize_and_imports_nothing_early(project):
    project.write({"site/sitecustomize.py": "mine = True"})
    body = "import sys, sitecustomize as s; print(s.mine, {'cupy', 'kcache'} & sys.modules.keys())"
    assert (
        project.run("run", *python(body, ""), env={"PYTHONPATH": "site"}).stdout == "True set()\n"
    )


@pytest.mark.parametrize(
    "flags", [(), ("--frozen", "-q"), ("--record", "r.jsonl", "--cache-dir=s")]
)
def test_run_starts_a_program_without_typer(project, flags):
    traced = [sys.executable, "-X", "importtime", "-m", "kcache"]
    env = {"KCACHE_LAYERS": "layer"}
    result = project.run("run", *flags, "sh", "-c", "exit 7", program=traced, env=env, status=7)
    assert "kcache.inputs.settings" in result.stderr
    assert "typer" not in result.stderr


@pytest.mark.short
def test_a_call_of_run_that_goes_around_typer_means_the_same():
    words = "--frozen -q --quiet --record --record=a=b --record= --cache-dir --cache-dir=d"
    words = [*words.split(), "--", "--", "-", "", "--json", "--froz", "--frozen=1", "app", "app"]
    command, rng = typer.main.get_command(app()).commands["run"], random.Random(5)
    calls = [rng.choices(words, k=rng.randint(0, 6)) for _ in range(1000)]
    plain = [(call, *parsed) for call in calls if (parsed := plain_run(["run", *call]))[1]]
    assert len(plain) > 200
    for call, given, program in plain:
        parsed = command.make_context("run", call).params
        assert parsed | {"program": list(parsed["program"])} == {
            "program": program,
            "record": given.get("--record"),
            "cache_dir": given.get("--cache-dir"),
            "frozen": "--frozen" in given,
            "quiet": "--quiet" in given,
            "as_json": False,
        }


def test_entries_and_toolkit_headers_are_read_while_the_program_waits(project):
    kernel = f"raw_module({IS_A + KERNEL!r}, prepend_cupy_headers=True)"
    project.run("run", *python(kernel))
    spy = """
import sys, threading
opened = set()
def note(event, arguments):
    if event == "open" and arguments[1] is None:
        for part in ("/v1/entries/", "cupy/carray.cuh"):
            if part in str(arguments[0]):
                opened.add((part, threading.current_thread().name))
sys.addaudithook(note)
"""
    wait = "[t.join() for t in threading.enumerate() if t.name == 'kcache read-ahead']"
    body = f"{wait}\n{kernel}\nprint(sorted(opened))"
    result = project.run("run", "--frozen", *python(body, spy + PRELUDE))
    expected = [("/v1/entries/", "kcache read-ahead"), ("cupy/carray.cuh", "kcache read-ahead")]
    assert result.stdout == f"{expected}\n"


def test_run_says_when_the_programs_python_has_no_kcache(project):
    project.run("-m", "venv", "--without-pip", "bare", program=[sys.executable])
    result = project.run("run", "--", "bare/bin/python", "-c", "print(1)", env={"PYTHONPATH": ""})
    assert result.stdout == "1\n" and "has no kcache" in result.stderr


@pytest.mark.parametrize("flags", [(), ("--frozen",)])
@pytest.mark.short
def test_run_passes_on_status_and_signals(project, flags):
    project.run("run", *flags, "--", "sh", "-c", "exit 7", status=7)
    project.run("run", *flags, "--", "sh", "-c", "kill -SEGV $$", status=-signal.SIGSEGV)
    project.run("run", *flags, "--", "no-such-program", status=127)
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    process = project.start("run", *flags, "--", "sh", "-c", script)
    process.stdout.readline()
    process.terminate()
    finish(process, 42)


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


def test_recording_merges_and_survives_a_killed_writer(project):
    project.run("run", "--record=r.jsonl", *python(f"raw_module({IS_A + KERNEL!r})"))
    torn = """open("r.jsonl", "a").write('{"name": "torn", "sou')\n"""
    body = f"{torn}raw_module({IS_B + KERNEL!r})\n{torn}import os; os.kill(os.getpid(), 9)"
    project.run("run", "--record=r.jsonl", *python(body), status=-9)
    assert counts(project.json("warm", "r.jsonl", "--arch=80,90")) == (2, 2, 0)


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
    assert (
        value_in(
            entryfile.decode(next(tmp_path.glob("two-store/v1/entries/*/*/*")).read_bytes()).binary
        )
        == B
    )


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
    assert value_in(entryfile.decode(project.entry_files()[0].read_bytes()).binary) == A


def test_recording_never_overwrites_another_file(project):
    project.write({"app.py": "print(1)\n"})
    project.run("run", "--record=app.py", "--", "true", status=2)
    assert Path("app.py").read_text() == "print(1)\n"
    write_recording({"source": ""}, version=2)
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
    ]
    accepted = 0
    for _ in range(600):
        write_recording({"source": ""} | {rng.choice(keys): rng.choice(values) for _ in range(2)})
        try:
            accepted += len(recording.read(os.path.abspath("r.jsonl"))[0])
        except kcache.UsageError as error:
            assert "r.jsonl" in str(error)
    assert 0 < accepted < 300


def test_a_debug_kernel_with_a_relative_line_replays_in_place(project):
    program = python(f"""raw_module('#line 1 "k.cu"\\n' + {IS_A + KERNEL!r}, "-lineinfo")""")
    assert "paths are inputs" in project.run("run", "--record=r.jsonl", *program).stderr
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new")
    project.run("run", "--frozen", "--cache-dir=new", *program)


def test_a_frozen_miss_that_the_program_swallows_is_reported(project):
    body = f"try: raw_module({IS_A + KERNEL!r})\nexcept Exception: pass"
    assert "missed while frozen" in project.run("run", "-q", "--frozen", *python(body)).stderr


def test_cupys_nvrtc_is_used_when_another_is_loaded_too(project, other_nvrtc):
    other = other_nvrtc["LD_PRELOAD"]
    body = f"compiler._get_nvrtc_version(); import ctypes; ctypes.CDLL({other!r})\n"
    project.run("run", *python(f"{body}raw_module({IS_A + KERNEL!r})"))
    assert project.json("inspect", "k")["entries"][0]["compiler"] == nvrtc_identity()
