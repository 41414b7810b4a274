import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import bare_nvcc
import pytest
from cupy_programs import python
from freshness_cases import IS_A, IS_B
from support import KERNEL, A, B, counts, finish, unwrapped, value_in, wait_until

from kcache.tools import binaries
from kcache.tools.nvcc import options
from kcache.util.errors import UsageError

needs_nvcc = pytest.mark.nvcc

SOURCE = '#include "v.h"' + KERNEL
BUILD = ("build", "--backend=nvcc", "--arch=90", "k.cu")
NO_NVCC = {"NVCC": "/nowhere/nvcc"}
ENDLESS = "#if __INCLUDE_LEVEL__ < 9\n" + '#include "endless.h"\n' * 30 + "#endif\n"
NO_PROCESS = """
def refuse(event, arguments):
    assert not event.startswith(("subprocess.", "os.posix_spawn", "os.fork", "os.exec")), event
sys.addaudithook(refuse)
"""


def program(project, *extra, head=""):
    call = f"raw_module({SOURCE!r}, '-I{project.root}', *{extra}, backend='nvcc')"
    return python(head + call)


def own_copy_of_nvcc(folder):
    """Copy nvcc and link to the rest of its toolkit, which it looks for beside its real file."""
    real = Path(bare_nvcc.command()[0]).resolve()
    (folder / "bin").mkdir(parents=True)
    for path in [*real.parent.parent.iterdir(), *real.parent.iterdir()]:
        if not (link := folder / path.relative_to(real.parent.parent)).exists() and path != real:
            link.symlink_to(path)
    return Path(shutil.copy(real, folder / "bin"))


def processes_in(folder):
    found = []
    for cwd in Path("/proc").glob("[0-9]*/cwd"):
        try:
            found += [cwd.with_name("comm").read_text()] * os.readlink(cwd).startswith(str(folder))
        except OSError:
            continue
    return found


@needs_nvcc
@pytest.mark.parametrize("extra", [(), ("-dc",)])
@pytest.mark.long
def test_a_program_gets_nvccs_code_and_log_and_sees_an_edit(project, extra):
    source = SOURCE + "__device__ void warns() { int unused; }"
    body = "log = io.StringIO()\n"
    body += f"code = nvcc({source!r}, '-I{project.root}', *{extra}, log_stream=log)"
    body += (
        "\nopen('out', 'wb').write(code); print(re.sub(r'\\S*kern(el__)?.cu', '', log.getvalue()))"
    )
    project.with_header(A)
    stock = project.run(*python(body)[2:], program=[sys.executable]).stdout
    code = binaries.code(Path("out").read_bytes())
    for head in ("", NO_PROCESS):
        assert project.run("run", *python(head + body)).stdout == stock and "unused" in stock
        assert binaries.code(Path("out").read_bytes()) == code
    project.with_header(B)
    project.run("run", *python(body))
    assert value_in(Path("out").read_bytes()) == B and project.json("stats")["hits"] == 1


@needs_nvcc
def test_a_compile_error_is_cupys_exception_each_time(project):
    body = "try: nvcc('wrong;')\n"
    body += "except compiler.CompileException as e: print(e.backend, '(1): error' in str(e))"
    for flags in ((), ("--frozen",)):
        assert project.run("run", *flags, *python(body)).stdout == "nvcc True\n"


@needs_nvcc
@pytest.mark.long
def test_recorded_warmed_elsewhere_and_run_with_no_nvcc(project):
    project.with_header(A)
    for extra in ((), ("-dc",)):
        project.run("run", "--record=r.jsonl", "--strict", *program(project, *extra))
    store = {"KCACHE_DIR": project.root / "image"}
    assert counts(project.json("warm", "r.jsonl", "--arch=90", env=store)) == (2, 0, 0)
    small = store | NO_NVCC
    for extra in ((), ("-dc",)):
        project.run("run", "--frozen", *program(project, *extra, head=NO_PROCESS), env=small)

    assert {(e["tool"], e["client"]) for e in project.json("list", env=small)["entries"]} == {
        ("nvcc", "cupy")
    }
    entry = project.json("inspect", "k", env=small)["entries"][0]
    assert entry["state"] == "fresh" and "on trust" in entry["note"]
    assert "used on trust" in unwrapped(project.run("doctor", env=small).stdout)
    project.with_header(B)
    failed = project.run("run", "--frozen", *program(project), env=small, status=None)
    assert failed.returncode == 1 and "header v.h changed" in failed.stderr
    assert counts(project.json("warm", "--misses", env=store)) == (1, 0, 0)


@needs_nvcc
@pytest.mark.long
def test_a_manifest_builds_what_a_program_asks_for(project):
    project.with_header()
    manifest = '[[kernel]]\nsource = "k.cu"\narch = "90"\nbackend = "nvcc"\ninclude = "."'
    project.write({"kcache.toml": manifest + '\noptions = ["-rdc=true"]\ndefines.N = 2'})
    assert counts(project.json("warm")) == (1, 0, 0)
    project.run("run", "--frozen", *program(project, "-D", "N=2", "--device-c"))
    assert project.json("verify", "--rebuild")["rebuilt"] == 1
    assert counts(project.json("warm", "--from-store", "--arch=80")) == (1, 0, 0)


@needs_nvcc
def test_with_no_nvcc_the_pinned_build_wins_and_then_the_newest(project):
    project.write({"k.cu": KERNEL})
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "90"\nbackend = "nvcc"'})

    def value():
        project.run(*BUILD, "-o", "out", env=NO_NVCC)
        return value_in(Path("out").read_bytes())

    project.run("warm", "--pin=release", env={"NVCC_APPEND_FLAGS": f"-DV={A}"})
    project.run("warm", env={"NVCC_APPEND_FLAGS": f"-DV={B}"})
    assert value() == A
    project.run("prune", "--unpin=release")
    assert value() == B


@pytest.mark.long
@needs_nvcc
def test_its_identity_covers_what_it_runs_and_not_where_that_is(project, tmp_path):
    def status(**env):
        (kernel,) = project.json(*BUILD, env=env)["kernels"]
        return kernel["status"] if kernel["status"] == "cached" else kernel["reason"].split()[0]

    def altered(path):
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content + b"\n")
        path.chmod(0o755)

    project.with_header()
    nvcc = own_copy_of_nvcc(tmp_path / "cuda")
    assert (status(), status(NVCC=f"ccache {nvcc}")) == ("new", "cached")
    altered(nvcc.with_name("ptxas"))
    assert status(NVCC=nvcc) == "compiler"
    project.write({"gcc": f'#!/bin/sh\n{shutil.which("gcc")} "$@"\n'})
    os.chmod("gcc", 0o755)
    assert status(NVCC_CCBIN=project.root / "gcc") == "compiler"
    assert status(NVCC_PREPEND_FLAGS="-DN") == "compiler"


@needs_nvcc
def test_with_no_nvcc_flags_that_are_set_must_be_the_entrys(project):
    project.write({"k.cu": KERNEL})
    flags = {"NVCC_APPEND_FLAGS": f"-DV={A}"}
    project.run(*BUILD, env=flags)
    project.run(*BUILD, env=NO_NVCC | flags)
    project.run(*BUILD, env=NO_NVCC | {"NVCC_APPEND_FLAGS": f"-DV={B}"}, status=1)


@needs_nvcc
@pytest.mark.parametrize("way", ["script", "options file"])
@pytest.mark.long
def test_what_it_can_not_follow_is_left_to_cupy(project, way):
    project.write({"nvcc": f'#!/bin/sh\nexec {bare_nvcc.command()[0]} -DV=$VALUE "$@"\n'})
    os.chmod("nvcc", 0o755)
    script, flags = project.root / "nvcc", f"--options-file {project.root}/options"
    env = {"NVCC": script} if way == "script" else {"NVCC_APPEND_FLAGS": flags}
    for value in (A, B):
        project.write({"options": f"-DV={value}"})
        body = f"open('out', 'wb').write(nvcc({KERNEL!r}))"
        project.run("run", *python(body), env=env | {"VALUE": value})
        assert value_in(Path("out").read_bytes()) == value
    assert project.json("stats")["bypassed"] == {"options": 2}


@needs_nvcc
def test_a_header_may_be_called_kernel_cu_and_nvccs_own_folder_may_be_named(project):
    project.write({"kernel.cu": IS_A + KERNEL})
    root = Path(bare_nvcc.command()[0]).resolve().parent.parent
    folders = (
        f"-I{project.root}",
        f"-I{next(root.glob('**/cuda_runtime.h'), root / 'include/x').parent}",
    )
    call = python(f"nvcc('#include \"kernel.cu\"', *{folders})")
    project.run("run", *call)
    project.run("run", "--frozen", *call, env=NO_NVCC)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (NO_NVCC, "nvcc is not installed at /nowhere/nvcc; install the CUDA Toolkit"),
        pytest.param({"NVCC_CCBIN": "/nowhere/g++"}, "install g++", marks=needs_nvcc),
    ],
)
def test_what_is_missing_is_named(project, env, advice):
    project.with_header()
    assert advice in unwrapped(project.run(*BUILD, env=env, status=1).stderr)


@needs_nvcc
@pytest.mark.parametrize("ending", ["time limit", "Ctrl-C"])
def test_all_its_processes_are_stopped(project, tmp_path, ending):
    project.write({"k.cu": ENDLESS, "endless.h": ENDLESS})
    (scratch := tmp_path / "scratch").mkdir()
    limit = "--timeout=2" if ending == "time limit" else "--timeout=100"
    build = project.start(*BUILD, limit, env={"TMPDIR": scratch})
    wait_until(lambda: list(scratch.glob("*/*/header-0")) and "cc1plus\n" in processes_in(scratch))
    wait_until(lambda: not list(scratch.glob("*/*/near.h")) and list(scratch.glob("*/*/header-0")))
    if ending == "Ctrl-C":
        build.send_signal(signal.SIGINT)
    finish(build, 130 if ending == "Ctrl-C" else 1)
    wait_until(lambda: not processes_in(scratch) and not list(scratch.iterdir()), 10)


@pytest.mark.parametrize(
    "option",
    [
        "-ccbin=/bin/true", "-Xcompiler=-O2", "-Xcompiler=-wrapper", "--options-file=f", "--keep",
        "-Xptxas=-o=f", "-DN=$(touch f)", "-DN=`touch f`", '-DN=\\"; touch f; \\"', "-o", "f.cu",
        "--pre-include=$(touch f)", "-Xlinker=x", "--run", "-MD", "-DN=1,@f", "--pre-include=@f",
    ],
)  # fmt: skip
def test_a_recording_may_hold_only_harmless_options(project, option):
    header = {"format": "kcache-recording", "version": 2}
    line = {"name": "k", "tool": "nvcc", "options": [option], "source": IS_A + KERNEL}
    project.write({"r.jsonl": f"{json.dumps(header)}\n{json.dumps(line)}\n"})
    said = project.run("warm", "r.jsonl", "--arch=90", status=2).stderr
    named = option.partition("=")[2] or option
    assert repr(named)[1:-1] in said.partition("r.jsonl: k:")[2]
    assert not project.keys()


def test_nor_a_folder_that_a_shell_would_act_on(project):
    header = {"format": "kcache-recording", "version": 2}
    line = {"tool": "nvcc", "include": ["./$(touch f)"], "source": IS_A + KERNEL}
    project.write({"r.jsonl": f"{json.dumps(header)}\n{json.dumps(line)}\n"})
    assert "misread" in project.run("warm", "r.jsonl", "--arch=90", status=2).stderr


@pytest.mark.long
@needs_nvcc
def test_an_option_that_is_left_out_of_a_recording_is_named(project):
    project.with_header()
    for extra, name in [(("-Xcompiler", "-fPIC"), "--compiler-options"), (("--keep",), "--keep")]:
        said = project.run("run", "--record=r.jsonl", *program(project, *extra)).stderr
        assert "k@main is not recorded" in said and name in said
    assert len(project.keys()) == 1


def test_parsing_is_stable_and_lets_nothing_through_to_the_shell():
    rng = random.Random(14)
    words = ["-D", "-U", "-I", "-include", "-Xptxas", "-std", "-O", "-dc", "-rdc", "-G", "-ccbin"]
    parts = ["=", ",", " ", "N", "3", "true", "-v", "$", "`", '"', "\\", "'", ";", "\n", "(", "/"]
    accepted = 0
    for _ in range(20_000):
        given = [
            rng.choice([*words, ""]) + "".join(rng.choices(parts, k=rng.randrange(4)))
            for _ in range(rng.randint(1, 3))
        ]
        try:
            parsed = options.parse(given)
        except UsageError:
            continue
        accepted += 1
        assert options.parse(parsed.options).options == parsed.options, given
        assert not set("$`\n") & set("".join(parsed.options + parsed.folders)), given
    assert accepted > 500


@needs_nvcc
@pytest.mark.long
def test_a_frozen_deployment_may_still_ship_cupys_own_cache(project):
    project.with_header(A)
    project.run(*program(project)[2:], program=[sys.executable])
    project.run("run", "--frozen", *program(project))
    missed = {x["name"] for x in project.json("inspect", "--misses")["misses"]}
    assert not project.keys() and missed == {"preprocess.cu@nvcc"}  # CuPy runs it for its own key
    project.run("run", *program(project))
    project.with_header(B)  # kcache notices this edit, but CuPy's cache does not
    assert project.run("run", "--frozen", *program(project), status=None).returncode == 1


@needs_nvcc
@pytest.mark.long
def test_bundles_remotes_and_looking_ahead(project, tmp_path):
    pytest.importorskip("obstore")
    project.write({"v.h": IS_B})
    remote = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    project.run("run", "--record=r.jsonl", *program(project))
    project.run("export", "bundle")
    project.run("push", env=remote)
    project.run("import", "bundle", "--cache-dir=imported")
    project.run("run", "--frozen", "--cache-dir=imported", *program(project), env=NO_NVCC)
    project.run("run", "--frozen", "--cache-dir=fetched", *program(project), env=remote | NO_NVCC)
    waiting = "import glob, time\nwhile not glob.glob('ahead/v2/entries/*/*/*'): time.sleep(0.05)"
    ahead = ("--warm=r.jsonl", "--cache-dir=ahead")
    project.run("run", *ahead, *python(waiting, ""), env={"KCACHE_ARCH": 90})
    project.run("run", "--frozen", "--cache-dir=ahead", *program(project))


@needs_nvcc
def test_a_change_of_backend_is_not_put_down_to_their_default_options(project):
    project.with_header()
    project.build()
    said = project.run(*BUILD).stdout
    assert "k [nvcc]: compiler nvcc" in said and "option" not in said.partition("\n")[0]


@needs_nvcc
@pytest.mark.long
def test_a_header_that_asks_for_its_path_misses_when_it_is_found_in_another_folder(project):
    header = "__device__ char file[] = __FILE__;\n" + IS_A
    project.write({"k.cu": SOURCE, "second/v.h": header})
    project.run(*BUILD, "-Ifirst", "-Isecond")
    assert counts(project.json(*BUILD, "-Ifirst", "-Isecond")) == (0, 1, 0)
    project.write({"first/v.h": header})
    assert counts(project.json(*BUILD, "-Ifirst", "-Isecond")) == (1, 0, 0)
