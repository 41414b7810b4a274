"""Readers, builders, prunes and verifies on one store, killed at random, as are their compile
services and workers.

    python benchmarks/stress.py [SECONDS]

Exits 1 on a wrong binary, a traceback, a hang, an unexpected failure or an orphan, or if `verify`
is not clean after one `prune`.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from measure import KCACHE

from kcache.ipc.spawn import SCRIPT, Role

BASE = 0x5EED0000
HANG_SECONDS = 60
CHORES = {
    "prune": [["prune", "--max-size=60K"], ["prune", "--stale"], ["prune", "--all"], ["prune"]],
    "verify": [["verify"], ["verify", "--repair"], ["list"], ["stats"]],
}


def actor(role, folder, deadline, seed):
    """Builders make the same requests, each with a header of its own that it keeps editing."""
    rng, tally = random.Random(seed), Counter()
    (project := folder / f"project-{seed}").mkdir()
    (project / "k.cu").write_text('#include "v.h"\n__global__ void k(int* x) { *x = V + N; }')
    while time.monotonic() < deadline:
        header, number = (rng.randrange(4), rng.randrange(6)) if role == "builder" else (0, 0)
        (project / "v.h").write_text(f"#define V {BASE + 256 * header}")
        build = ["build", "k.cu", "--arch=90", f"-DN={number}", "-o", "-"]
        command = rng.choice(CHORES.get(role, [build]))
        # Some share a service, and some meet only at the store's locks.
        env = os.environ | {"KCACHE_RUN_LAUNCHER": str(seed % 2)}
        process = subprocess.Popen(
            [*KCACHE, *command],
            cwd=project,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        is_doomed = rng.random() < 0.4
        try:
            stdout, stderr = process.communicate(
                timeout=rng.uniform(0.2, 2) if is_doomed else HANG_SECONDS
            )
        except subprocess.TimeoutExpired:
            process.kill()
            stdout, stderr = process.communicate()
            tally["killed" if is_doomed else f"FAULT: {command[0]} hung"] += 1
        tally[role] += 1
        expected = (BASE + 256 * header + number).to_bytes(4, "little")
        if b"Traceback" in stderr or process.returncode not in (0, -9):
            tally[f"FAULT: {command}: {(stderr or stdout)[-400:]}"] += 1
        elif command is build and process.returncode == 0 and expected not in stdout:
            tally["FAULT: wrong binary"] += 1
    return tally


def own_processes():
    """Yield the id and the role of each service, tool host and worker of our store."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            words = (folder / "cmdline").read_text().split("\0")
            role = words[words.index(SCRIPT) + 1]
            if os.environ["KCACHE_DIR"].encode() in (folder / "environ").read_bytes():
                yield int(folder.name), role


def killer(deadline):
    rng, tally = random.Random(0), Counter()
    while time.monotonic() < deadline:
        time.sleep(rng.uniform(1, 3))
        with suppress(IndexError, ProcessLookupError):
            pid, role = rng.choice(list(own_processes()))
            os.kill(pid, signal.SIGKILL)
            tally["killed services" if role == Role.SERVICE else "killed hosts or workers"] += 1
    return tally


def main():
    deadline = time.monotonic() + float(sys.argv[1] if sys.argv[1:] else 300)
    roles = ["builder", "builder", "builder", "reader", "reader", "prune", "prune", "verify"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(roles)) as threads:
        os.environ["KCACHE_DIR"] = f"{folder}/store"
        actors = [
            threads.submit(actor, role, Path(folder), deadline, n) for n, role in enumerate(roles)
        ]
        tally = killer(deadline) + sum((future.result() for future in actors), Counter())
        time.sleep(5)
        if any(own_processes()):
            tally["FAULT: a process was left behind"] += 1
        for command in ("stats", "prune", "verify"):
            if subprocess.call([*KCACHE, command]):
                tally[f"FAULT: the final {command} failed"] += 1
    for name, number in sorted(tally.items()):
        print(f"{number:6} {name}")
    sys.exit(any(name.startswith("FAULT") for name in tally))


if __name__ == "__main__":
    main()
