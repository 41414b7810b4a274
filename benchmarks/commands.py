"""nvcc, gcc and g++ as commands, each row against its peer.

    python benchmarks/commands.py [ROW...]

No row needs a GPU. `extension` and `hit` need PyTorch, `hit` also ccache and sccache, and
`flashinfer` FlashInfer and a libcuda.so to link with. Exits 1 if a target is missed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measure import KCACHE, in_turns, run

PROGRAMS = Path(__file__).resolve().with_name("programs")
SMALL = 'extern "C" __global__ void k(float* x) {{ x[threadIdx.x] *= {}; }}\n'
SMALL_C = "#include <stdio.h>\n#include <string.h>\nint f(char* x) {{ return puts(x) + {}; }}\n"


def new_node(work):
    """Return the variables of a new container: the same paths, with nothing in them."""
    shutil.rmtree(home := work / "home", ignore_errors=True)
    (home / "tmp").mkdir(parents=True)
    others = {"TORCH_CUDA_ARCH_LIST": "9.0", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    others["TORCH_NO_COMPILER_WRAPPER"] = "1"  # or PyTorch puts any ccache in front
    return {"HOME": home, "TMPDIR": home / "tmp", "KCACHE_DIR": home / "store", **others}


def report(row, ours, peer, is_met, target):
    verdict = "" if is_met else "  MISSED"
    print(
        f"{row:<44}{ours:8.3f} s {peer:8.3f} s {peer / ours:7.2f}  ({target}){verdict}", flush=True
    )
    return is_met


def from_a_release(name, target, work):
    program, bundle = [sys.executable, PROGRAMS / f"{name}.py"], work / "v1.kcache"
    stock = run(program, new_node(work))
    run([*KCACHE, "run", "--record", work / "r.jsonl", "--", *program], env := new_node(work))
    run([*KCACHE, "warm", work / "r.jsonl", "--pin=v1", "--strict"], env)
    run([*KCACHE, "export", bundle, "--pin=v1"], env)

    def start():
        run([*KCACHE, "import", bundle, "--pin=v1"], env := new_node(work))
        return run([*KCACHE, "run", "--", *program], env)

    (ours,) = in_turns(3, start)
    report(f"{name}, the whole process", ours.wall, stock.wall, True, "no target")
    return report(name, ours.inner, stock.inner, stock.inner >= target * ours.inner, target)


def warm(work):
    for number in range(100):
        (work / f"{number}.cu").write_text(SMALL.format(number))
    script = f"cd {work} && seq 0 99 | xargs -P%d -I@ nvcc -arch=sm_90 -cubin @.cu"
    record = [*KCACHE, "run", "--record", work / "r.jsonl", "--", "sh", "-c"]
    run([*record, script % len(os.sched_getaffinity(0))], new_node(work))
    (ours,) = in_turns(
        3, lambda: run([*KCACHE, "warm", work / "r.jsonl", "--strict"], new_node(work))
    )
    peer = run(["sh", "-c", script % 1], new_node(work))
    return report("warm of 100 commands", ours.wall, peer.wall, peer.wall >= 10 * ours.wall, 10)


def timed(command, times=1):
    """Return a command that runs another in a Python of its own, and prints the last run's time."""
    code = f"""if True:
        import subprocess, sys, time
        for _ in range({times}):
            started = time.perf_counter()
            subprocess.run({command!r}, shell=True, check=True, stderr=subprocess.DEVNULL)
        print(time.perf_counter() - started, file=sys.stderr)"""
    return [sys.executable, "-S", "-c", code]


def hit_and_miss(work):
    run([*KCACHE, "run", "--", sys.executable, PROGRAMS / "extension.py"], env := new_node(work))
    (folder,) = Path(env["HOME"]).glob(".cache/torch_extensions/*/twice")
    listed = subprocess.run(["ninja", "-t", "commands"], cwd=folder, capture_output=True, text=True)
    nvcc = re.search(r"\S*nvcc .*", listed.stdout)[0]
    peers = {name: f"cd {folder} && {name} {nvcc}" for name in ("ccache", "sccache")}
    plain, kcache = f"cd {folder} && {nvcc}", [*KCACHE, "run", "--"]
    try:
        subprocess.run(["sccache", "--start-server"], env=os.environ | env, capture_output=True)
        for command in peers.values():
            subprocess.run(command, shell=True, env=os.environ | env, check=True)
        commands = [
            *map(timed, peers.values()),
            [*kcache, *timed(plain)],
            [*kcache, *timed(plain, 2)],
        ]
        ccache, sccache, first, later = in_turns(7, *(partial(run, x, env) for x in commands))
    finally:
        subprocess.run(["sccache", "--stop-server"], env=os.environ | env, capture_output=True)
    met = []
    for row, ours in (("a run's first hit", first.inner), ("a later hit", later.inner)):
        met.append(
            report(f"{row}, and ccache", ours, ccache.inner, ours < ccache.inner + 0.05, "+50 ms")
        )
        met.append(report(f"{row}, and sccache", ours, sccache.inner, ours < sccache.inner, 1))
    return all(met) & miss("the extension's miss", plain, work, 1)


def miss(row, command, work, repeat):
    def under_kcache():
        store = {"KCACHE_DIR": tempfile.mkdtemp(dir=work)}
        return run([*KCACHE, "run", "--", *timed(command)], store)

    peer, ours = (
        each.inner for each in in_turns(repeat, partial(run, timed(command)), under_kcache)
    )
    return report(row, ours, peer, ours < max(1.03 * peer, peer + 0.15), "+3% or 0.15 s")


def small_miss(work):
    (work / "k.cu").write_text(SMALL.format(2))
    return miss("a small miss", f"cd {work} && nvcc -arch=sm_90 -cubin k.cu", work, 9)


def make(work):
    for number in range(200):
        (work / f"{number}.c").write_text(SMALL_C.format(number))
    (work / "Makefile").write_text("all: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    command = shlex.split(f"make -B -C {work} CFLAGS=-O2")
    peer, ours = in_turns(
        3,
        lambda: run(command, new_node(work)),
        lambda: run([*KCACHE, "run", "--", *command], new_node(work)),
    )
    return report("make of 200 misses", ours.wall, peer.wall, ours.wall < 1.15 * peer.wall, "+15%")


ROWS = {
    "extension": partial(from_a_release, "extension", 15),
    "flashinfer": partial(from_a_release, "flashinfer_modules", 30),
    "warm": warm,
    "hit": hit_and_miss,
    "miss": small_miss,
    "make": make,
}


def main():
    print(f"{'':<44}{'kcache':>10} {'peer':>10} {'ratio':>7}")
    met = []
    for row in sys.argv[1:] or ROWS:
        with tempfile.TemporaryDirectory() as work:
            met.append(ROWS[row](Path(work)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
