"""Run a command with an empty store, and draw what each process and each compile did meanwhile.

    python benchmarks/timeline.py [--store DIR] COMMAND...

The processes are sampled from /proc, and the rest is read from the store afterwards, so kcache runs
as it always does. A darker cell is a busier process. With --store, that store is used as it is.
"""

import ctypes
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from measure import PR_SET_CHILD_SUBREAPER

from kcache.model import entryfile
from kcache.util import blobs

COLUMNS, SHADES = 100, " .:+#"
LONGEST_WAITS = 12


def descendants(pid):
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in Path(f"/proc/{pid}/task/{thread}/children").read_text().split():
                yield child, pid
                yield from descendants(child)


def role_of(pid, parent):
    words, parents = (Path(f"/proc/{x}/cmdline").read_text().split("\0") for x in (pid, parent))
    script = next((n for n, word in enumerate(words) if word.endswith("/background.py")), None)
    if script is None:
        return "kcache" if "kcache" in " ".join(words[:3]) else os.path.basename(words[0])
    return "worker" if words == parents and words[script + 1] == "host" else words[script + 1]


def sample(command, env):
    """Return the command's start and end, and each process's (time, CPU seconds) samples."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that the service stays a descendant
    samples, roles, started = defaultdict(list), {}, time.time()
    process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        for pid, parent in descendants(os.getpid()):
            with suppress(OSError):
                ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
                samples[pid].append((time.time(), sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")))
                roles[pid] = role_of(pid, parent) or roles.get(pid, "")
        time.sleep(0.02)
    return started, time.time(), {f"{roles.get(k, '')} {k}": v for k, v in samples.items()}


def bar(samples, started, step):
    busy, before = [0.0] * (COLUMNS + 1), 0.0
    for when, seconds in samples:
        busy[min(COLUMNS, int((when - started) / step))] += seconds - before
        before = seconds
    return "".join(SHADES[min(len(SHADES) - 1, round(4 * each / step))] for each in busy)


def print_waits(store, started):
    """Print the longest gaps between the uses of two kernels, with the compile that ended each."""
    subprocess.run([sys.executable, "-m", "kcache", "stats", "-q", f"--cache-dir={store}"])
    entries = {p.name: entryfile.decode(blobs.of_path(p)) for p in store.glob("v2/entries/*/*/*")}
    with closing(sqlite3.connect(store / "v2/index.sqlite")) as db:
        sql = "SELECT key, min(time) FROM asked WHERE time > ? GROUP BY key ORDER BY 2"
        uses = db.execute(sql, [started]).fetchall()
    before = [started, *(when for _, when in uses)]
    gaps = [
        (when - last, when, entries[key]) for (key, when), last in zip(uses, before, strict=False)
    ]
    gaps.sort(key=lambda gap: -gap[0])
    print(f"\n{'gap':>6}{'ends at':>9}{'compile':>9}{'built at':>9}")
    for gap, when, entry in sorted(gaps[:LONGEST_WAITS], key=lambda gap: gap[1]):
        built = entry.built
        how = ("ahead " if built.speculative else "") + ("PCH" if built.pch else "plain")
        times = f"{gap:6.2f}{when - started:9.2f}{built.seconds:9.2f}{built.time - started:9.2f}"
        print(f"{times}  {how:<12}{entry.name[:60]}")
    rest = gaps[LONGEST_WAITS:]
    compiling = sum(entry.built.seconds for _, _, entry in rest)
    print(
        f"The other {len(rest)}: {sum(g[0] for g in rest):.2f} s, for {compiling:.2f} s of compiles"
    )


def main(*command):
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        if command[0] == "--store":
            store, command = Path(command[1]).resolve(), command[2:]
        caches = {
            x: f"{folder}/{x}" for x in ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        started, ended, processes = sample(
            command, os.environ | caches | {"KCACHE_DIR": str(store)}
        )
        step = (ended - started) / COLUMNS
        print(f"{ended - started:.2f} s in all; a cell is {step * 1000:.0f} ms")
        for name, samples in processes.items():
            if samples[-1][1] > 0.02:
                print(f"{name:<16}{samples[-1][1]:5.2f} |{bar(samples, started, step)}|")
        print_waits(store, started)


if __name__ == "__main__":
    main(*sys.argv[1:])
