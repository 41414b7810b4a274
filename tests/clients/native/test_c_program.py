"""A C program that links NVRTC and nvJitLink behaves the same with and without kcache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, counts, finish, nvrtc_library, profile_of, unwrapped, wait_until

from kcache.tools import binaries
from kcache.util import libraries

HERE = Path(__file__).parent
FILES = ["cubin", "ptx", "ltoir", "log", "refusal", "nothing", "linked-cubin", "linked-ptx"]
LINKER = profile_of("nvjitlink")
COMPILERS = [Path(nvrtc_library()), Path(LINKER.compiler.path)]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]

pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and COMPILERS[1].name), reason="needs gcc and nvJitLink"
)
needs_the_device_runtime = pytest.mark.skipif(not LINKER.folders, reason="needs libcudadevrt.a")


def built(path, *flags):
    flags += tuple(f"-I{library.parent}/../include" for library in COMPILERS)
    flags += tuple(f"-Wl,-rpath,{library.parent}" for library in COMPILERS)
    flags += ("-Wl,--disable-new-dtags",)  # so that NVRTC 13.0 finds its builtins there too
    command = ["gcc", "-fno-plt", HERE / "program.c", *flags, *COMPILERS, "-pthread", "-o", path]
    subprocess.run(command, check=True)
    return path


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return built(tmp_path_factory.mktemp("c") / "program")


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    """A command that runs the program, and the library too, under AddressSanitizer."""
    folder = tmp_path_factory.mktemp("asan") / f"kcache/lib/{os.uname().machine}"
    folder.mkdir(parents=True)
    sources = (REPOSITORY / "native/client").glob("*.c")
    subprocess.run(
        ["gcc", *SANITIZED, "-shared", "-fPIC", *sources, "-o", folder / "client.so"], check=True
    )
    (folder / "known").write_text("leak:libnvrtc\nleak:libnvJitLink\n")
    shutil.copy(libraries.path("hook"), folder)
    (folder / "../libasan.so.detour").mkdir()
    variables = [f"LD_PRELOAD={folder}/../libasan.so.detour/../{folder.name}/hook.so"]
    variables.append(f"LSAN_OPTIONS=suppressions={folder}/known:print_suppressions=0")
    return "env", *variables, built(folder / "program", *SANITIZED)


@pytest.fixture(autouse=True)
def header(project):
    project.write({"src/near.h": "#define V 1000"})
    for folder in LINKER.folders[:1]:
        Path("libcudadevrt.a").symlink_to(f"{folder}/libcudadevrt.a")


def results(project, *command, **keywords):
    said = project.run(*command, **keywords)
    files = [Path(name) for name in FILES if Path(name).exists()]
    made = {path.name: binaries.code(path.read_bytes()) for path in files}
    for path in files:
        path.unlink()
    return said.stdout, said.stderr, made


@pytest.mark.short
@pytest.mark.parametrize(("mode", "calls"), [("once", 2), ("link", 3)])
def test_every_getter_answers_as_the_real_one(project, program, mode, calls):
    bare = results(project, mode, program=[program])
    assert len(bare[2]) > 1
    for flags in ((), ("--frozen", "--strict")):
        assert results(project, "run", *flags, "--", program, mode) == bare
    assert project.json("stats")["clients"] == {
        "program": {"hits": calls, "misses": calls, "bypassed": 0}
    }


@needs_the_device_runtime
@pytest.mark.long
def test_ptx_is_held_back_from_the_linker_unless_it_is_wrong(project, program):
    bare = results(project, "ptx", program=[program])
    recording = ("run", "--record=r.jsonl", "--cache-dir=ci", "--quiet", "--", program, "ptx")
    assert results(project, *recording) == bare
    project.run("warm", "r.jsonl", "--arch=90", "--strict")
    assert results(project, "run", "--frozen", "--strict", "--", program, "ptx") == bare
    assert [entry["emit"] for entry in project.json("list")["entries"]].count("added") == 2


@pytest.mark.long
def test_it_is_recorded_and_warmed_for_another_place(project, program, tmp_path, monkeypatch):
    for mode in ("once", "link"):
        project.run("run", "--record=r.jsonl", "--strict", "--cache-dir=ci", "--", program, mode)
    assert "binaries" not in Path("r.jsonl").read_text()
    monkeypatch.chdir(shutil.copytree(project.root, tmp_path / "image"))
    assert counts(project.json("warm", "r.jsonl", "--arch=80,90", "--strict")) == (10, 0, 0)
    for mode in ("once", "link"):
        project.run("run", "--frozen", "--strict", "--", program, mode)
    listed = {(e["name"], e["tool"], e["client"]) for e in project.json("list")["entries"]}
    assert {("k@program", "nvrtc", "program"), ("k@program", "nvjitlink", "program")} <= listed
    assert {entry["state"] for entry in project.json("inspect", "k")["entries"]} == {"fresh"}
    assert not project.json("verify", "--rebuild")["problems"]
    assert counts(project.json("warm", "--from-store", "--arch=86"))[::2] == (5, 0)


def test_frozen_warns_by_name_and_fails_only_if_strict(project, program):
    bare = results(project, "once", program=[program])
    stdout, stderr, made = results(project, "run", "--frozen", "--", program, "once")
    assert (stdout, made) == bare[::2] and "k@program for sm_90 is not in" in stderr
    assert not project.keys()
    project.run("run", "--frozen", "--strict", "--", program, "once", status=1)
    assert counts(project.json("warm", "--misses")) == (2, 0, 0)
    project.run("run", "--frozen", "--strict", "--", program, "once")
    project.write({"src/near.h": "#define V 5"})
    said = project.run("run", "--audit", "--", program, "once", status=1).stderr
    assert "a changed header: 1 kernel" in said and "src/near.h" in unwrapped(said)


@needs_the_device_runtime
@pytest.mark.long
def test_threads_and_forks_under_the_sanitizer(project, sanitized):
    for mode in ("once", "link", "crowd"):
        assert not project.run("run", "--", *sanitized, mode).stderr
    stats = project.json("stats")
    assert (stats["misses"], stats["hits"], stats["bypassed"]) == (10, 245, {})
    assert not project.run("run", "--", *sanitized, "ptx").stderr


def test_the_tests_can_see_each_kind_of_background_process(project):
    """If they could not, every check that no process is left behind would pass vacuously."""
    script = "import ctypes, sys; nvrtc, p = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p();"
    script += "nvrtc.nvrtcCreateProgram(ctypes.byref(p), b'', None, 0, None, None);"
    script += "nvrtc.nvrtcCompileProgram(p, 0, None); print(flush=True); input()"
    command = ("run", "--", sys.executable, "-c", script, nvrtc_library())
    program = project.start(*command, stdin=subprocess.PIPE)
    program.stdout.readline()
    kinds = (project.proxies, project.services, project.hosts, project.workers)
    assert [len(find()) for find in kinds] == [1, 1, 1, 1]
    program.stdin.write("\n")
    finish(program)
    wait_until(lambda: not any(find() for find in kinds))


def test_damaged_answers_under_the_sanitizer(project, sanitized):
    edit = f"sed 's|.*/background.py$|{HERE}/garbling_proxy.py|'"
    swapping = f'KCACHE_RUN_SPAWN="$(echo "$KCACHE_RUN_SPAWN" | {edit})"'
    command = ("sh", "-c", f'{swapping} exec "$@"', "sh", *sanitized, "many", 100)
    assert not project.run("run", "--", *command).stderr
    assert project.json("stats")["hits"] == 3 * 101 - 3


@pytest.mark.parametrize("proxy", ["/nowhere/python", "/bin/false"])
def test_with_no_proxy_the_real_library_compiles(project, program, proxy):
    stdout, _, made = results(project, "once", program=[program])
    command = ("--", "env", f"KCACHE_RUN_SPAWN={proxy}", program, "once")
    said = results(project, "run", *command)
    assert said[::2] == (stdout, made) and said[1].count("can't reach") == 1
    assert "not seen" in project.run("run", "--frozen", "--strict", *command, status=1).stderr


@pytest.mark.long
def test_nothing_leaks_over_30_000_programs(project, program):
    process = project.start("run", "--", program, "many", 30_000)
    wait_until(project.keys)
    sizes = []
    while process.poll() is None and (proxies := project.proxies()):
        try:
            sizes.append(int(Path(f"/proc/{proxies[0]}/statm").read_text().split()[1]))
            process.wait(1)
        except (subprocess.TimeoutExpired, OSError):
            continue
    (early, early_fd), (late, late_fd) = (
        map(int, x.split()) for x in process.communicate()[0].splitlines()
    )
    # The sizes are in pages. A leak of one byte for each program would add 7.
    assert late - early < 64 and late_fd == early_fd
    assert sizes[-2] < 2 * sizes[len(sizes) // 2]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_libraries_need_no_glibc_after_2_28(machine):
    folder = Path(libraries.path("hook")).parent.with_name(machine)
    versions = {p.stem: re.findall(rb"GLIBC_2\.(\d+)", p.read_bytes()) for p in folder.iterdir()}
    assert not versions.pop("hook")
    assert versions.keys() == {
        "client",
        "command_tracer",
        "gcc_tracer",
        "getenv_tracer",
        "statuses",
    }
    assert max(int(each) for needed in versions.values() for each in needed) <= 28
