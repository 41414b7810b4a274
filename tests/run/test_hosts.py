"""Programs that never compile do the same under `kcache run` as without it.

The cases with an old glibc need TEST_OLD_GLIBC: a folder filled as in `.ci/run`.
"""

import ctypes.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import KCACHE, nvrtc_library

COMMAND = Path(sys.executable).with_name("kcache")  # the launcher, which sees the signals
OLD = os.environ.get("TEST_OLD_GLIBC", "/nowhere")
PYTHONS = ["/usr/bin/python3", *os.environ.get("TEST_OTHER_PYTHONS", "").split()]
MAIN = 'int puts(const char*), f(void); int main(void) { f(); puts("ran"); }'
INITIAL_EXEC = 'tls_model("initial-exec")'
SIGNALS = "grep -E 'Sig(Ign|Blk)' /proc/self/status"

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


class Host(NamedTuple):
    command: str  # for bash, where RUN stands for `env` or for `kcache run --`
    files: dict = {}  # noqa: RUF012
    build: str = ""


def with_library(source, main=MAIN):
    build = "gcc -shared -fPIC l.c -o libl.so && gcc m.c -L. -ll -Wl,-rpath,$PWD -o m"
    return Host("RUN ./m", {"l.c": source, "m.c": main}, build)


def built_with(flags, command="RUN ./m", source=""):
    files = {"m.c": f"{MAIN} int f(void) {{ return 0; }} {source}"}
    return Host(command, files, f"gcc {flags} m.c -o m")


HOSTS = {
    "aligned thread storage": with_library(
        f"__thread char c __attribute__((aligned(128), {INITIAL_EXEC})); int f() {{ return ++c; }}"
    ),
    "large thread storage": with_library(
        f"__thread char c[1000000] __attribute__(({INITIAL_EXEC})); int f() {{ return ++*c; }}"
    ),
    "a library's thread storage": with_library(
        "__thread double work[1024];", "extern __thread double work[]; int main() { *work = 2; }"
    ),
    "AddressSanitizer": built_with("-fsanitize=address"),
    "AddressSanitizer, linked statically": built_with("-fsanitize=address -static-libasan"),
    "AddressSanitizer with its own options": built_with(
        "-fsanitize=address",
        "RUN env ASAN_OPTIONS=detect_leaks=0 ./m",
        'char *__asan_default_options() { return "color=never"; }',
    ),
    "ThreadSanitizer": built_with("-fsanitize=thread", "RUN setarch -R ./m"),
    "gprof": built_with("-pg -rdynamic", "rm -f gmon.out; RUN ./m; ls gmon.out"),
    "a static program": built_with("-static"),
    "jemalloc": Host(
        "RUN sh -c 'LD_PRELOAD=libjemalloc.so.2:$LD_PRELOAD exec ./job'",
        {"job": "#!/bin/sh\nread name < /proc/$$/comm; echo $name"},
        f"chmod +x job && test -n '{ctypes.util.find_library('jemalloc') or ''}'",
    ),
    "a script with no #! line": Host("RUN ./job a 'b c'", {"job": 'echo $0 "$@"'}, "chmod +x job"),
    "the same on PATH": Host("PATH=bin:$PATH RUN job", {"bin/job": "echo $0"}, "chmod +x bin/job"),
    "default signals": Host(f"RUN {SIGNALS}"),
    "ignored signals": Host(f"trap '' PIPE XFSZ INT HUP CHLD; exec RUN {SIGNALS}"),
    "one ignored signal": Host(f"trap '' XFSZ; RUN {SIGNALS}"),
    "no locale": Host("unset LANG LC_ALL LC_CTYPE; RUN sh -c 'printf é | wc -m; echo $LC_CTYPE'"),
    "the C locale": Host("unset LC_ALL; LC_CTYPE=C RUN sh -c 'echo $LC_CTYPE'"),
    "other variables": Host(
        "env a.b=c RUN env -0 | grep -zvE '^(KCACHE_|LD_PRELOAD|PYTHONPATH|_=|USE_PYT|OPENMM_)'"
        " | sort -z"
    ),
    "open descriptors": Host("RUN ls /proc/self/fd 7< /dev/null"),
    **{
        f"another Python, {Path(python).name}": Host(
            f"PYTHONPATH=$PWD/site RUN {python} -W error -c 'import sys; print(sys.mine, sys.path)'"
            f"; RUN {python} -c 'print(1)'",
            {"site/sitecustomize.py": "import sys; sys.mine = True"},
            f"{python} -c pass",
        )
        for python in PYTHONS
    },
    "glibc 2.31": Host(
        "RUN ./m",
        {"m.c": 'int dprintf(), _exit(); void _start() { dprintf(1, "%Lf", 1.5L); _exit(0); }'},
        f"old={OLD}/x86/lib/x86_64-linux-gnu; gcc -w -std=gnu11 -nostartfiles -mstackrealign m.c"
        " -Wl,--dynamic-linker=$(echo $old/ld-2.*.so),-rpath,$old -o m",
    ),
    "glibc 2.31 on AArch64": Host(
        "RUN sh arm",
        {
            "arm": "hook=$(env | grep '^LD_[PA]' | sed 's/x86_64/aarch64/; s/^/-E /')\n"
            f"exec {OLD}/x86/usr/bin/qemu-aarch64-static -L {OLD}/arm $hook"
            f" {OLD}/arm/usr/bin/seq -w 8 10"
        },
    ),
}


def shell(command):
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, timeout=60)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.long
@pytest.mark.parametrize("host", HOSTS)
def test_a_host_is_undisturbed(project, host):
    command, files, build = HOSTS[host]
    if "signal" in host and not COMMAND.exists():
        pytest.skip("needs the kcache command that an install makes")
    project.write(files)
    if shell(build)[0] or (bare := shell(command.replace("RUN", "env")))[0]:
        pytest.skip("this host can't be built or run here")
    kcache = COMMAND if COMMAND.exists() else " ".join(KCACHE)
    assert shell(command.replace("RUN", f"{kcache} run --")) == bare
    # Now kcache stays as the command's parent, and then says that nothing was compiled.
    _, stdout, stderr = shell(command.replace("RUN", f"{kcache} run --quiet --audit --"))
    stderr = "".join(x for x in stderr.splitlines(True) if not x.startswith("kcache: error"))
    assert (stdout, stderr) == bare[1:]


DLADDR = f"""
import ctypes
nvrtc, info = ctypes.CDLL({nvrtc_library()!r}), (ctypes.c_void_p * 4)()
function = ctypes.cast(nvrtc.nvrtcCompileProgram, ctypes.c_void_p)
ctypes.CDLL("libdl.so.2").dladdr(function, info)
print(ctypes.string_at(info[0]), ctypes.string_at(info[2]), info[3] == function.value)
"""


def test_dladdr_names_the_compiler(project):
    bare = project.run("-c", DLADDR, program=[sys.executable]).stdout
    assert project.run("run", "--", sys.executable, "-c", DLADDR).stdout == bare


def test_an_audit_does_not_pass_behind_a_program_that_hides_every_load(project):
    project.write(HOSTS["gprof"].files)
    shell(HOSTS["gprof"].build)
    assert "not seen" in project.run("run", "--audit", "--", "./m", status=1).stderr
