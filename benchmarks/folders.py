"""Restoring a folder of 10,000 files, against `tar -x` of the same files.

    python benchmarks/folders.py

The files are half text and half random bytes, of 0.1 to 20 kB, ten to a folder. Each restore goes
to a new home folder under TMPDIR. The restore is the time that a pin adds before the command
starts. Exits 1 if that misses the target.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from measure import KCACHE, in_turns, run

TARGET = 1.5
WORDS = ["tmp0", "tl.load(", "in_ptr0", "xindex", "None", " = ", " + ", ")\n    ", "float32"]


def fill(folder):
    rng = random.Random(1)
    for number in range(10_000):
        (path := folder / f"{number // 10:03x}/{rng.randbytes(12).hex()}").parent.mkdir(
            exist_ok=True
        )
        size = int(100 * 200 ** rng.random())
        text = "".join(rng.choices(WORDS, k=size // 6)).encode()
        path.write_bytes(text if number % 2 else rng.randbytes(size))


def main(work):
    (source := work / "source").mkdir()
    fill(source)
    store, recording = {"KCACHE_DIR": work / "store"}, work / "r.jsonl"
    copy = ["sh", "-c", f'cp -r {source}/. "$WARP_CACHE_PATH"']
    run([*KCACHE, "run", "--record", recording, "--folder=warp", "--", *copy], store)
    run([*KCACHE, "warm", recording, "--pin=v1"], store)
    run(["tar", "-cf", work / "plain.tar", "-C", source, "."])
    run(["tar", "-czf", work / "zipped.tgz", "-C", source, "."])

    def new_folder():
        os.sync()
        return tempfile.mkdtemp(dir=work)

    def start(*flags):
        """Time a run until its command starts."""
        env = store | {"XDG_CACHE_HOME": new_folder()}
        started = time.time()
        cost = run(
            [*KCACHE, "run", "--report=/dev/null", *flags, "--", "sh", "-c", "date +%s.%N >&2"], env
        )
        return cost._replace(wall=cost.inner - started)

    plain, zipped, ours, without = (
        each.wall
        for each in in_turns(
            9,
            lambda: run(["tar", "-xf", work / "plain.tar", "-C", new_folder()]),
            lambda: run(["tar", "-xf", work / "zipped.tgz", "-C", new_folder()]),
            lambda: start("--pin=v1"),
            start,
        )
    )
    print(f"tar -x: {plain:.3f} s, or {zipped:.3f} s if gzipped")
    for row, seconds in (("until the command starts", ours), ("the restore", ours - without)):
        print(f"{row:<26}{seconds:7.3f} s, {seconds / plain:.2f} and {seconds / zipped:.2f} times")
    return ours - without <= TARGET * plain


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not main(Path(folder)))
