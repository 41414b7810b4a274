"""What the benchmarks share: running a process, and measuring all that it started."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

KCACHE = [os.path.join(os.path.dirname(sys.executable), "kcache")]
PR_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    wall: float
    cpu: float  # with all that it started, the compile service too
    megabytes: float
    inner: float  # the last word on stderr, if that is a number: a time taken inside the process


def run(command, env=None, cores=None, copies=1):
    """Start `copies` of a command together, and wait for them all."""
    # The compile service is no child of the command's, so adopt it to learn its CPU time.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    pinned = sorted(os.sched_getaffinity(0))[:cores]
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        processes = [
            subprocess.Popen(
                [*map(str, command)],
                env=os.environ | {name: str(value) for name, value in (env or {}).items()},
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd="/",
                preexec_fn=lambda: os.sched_setaffinity(0, pinned),
            )
            for _ in range(copies)
        ]
        endings = [os.wait4(process.pid, 0) for process in processes]
        wall = time.perf_counter() - started
        with suppress(ChildProcessError):
            while True:
                endings.append((0, 0, os.wait4(-1, 0)[2]))
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)  # or a peer's server would be awaited
        errors.seek(0)
        said = errors.read()
    if any(status for _, status, _ in endings):
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{said[-2000:]}")
    last = (said.split() or [""])[-1]
    return Cost(
        wall,
        sum(usage.ru_utime + usage.ru_stime for _, _, usage in endings),
        max(usage.ru_maxrss for _, _, usage in endings) / 1024,
        float(last) if last.replace(".", "").isdigit() else float("nan"),
    )


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def in_turns(repeat, *measures):
    """Return each measure's median. They take turns, so that drift affects all alike."""
    turns = [[measure() for measure in measures] for _ in range(repeat)]
    return [median(costs) for costs in zip(*turns, strict=True)]
