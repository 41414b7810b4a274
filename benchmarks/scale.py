"""How each command's time and memory grow with the store.

    python benchmarks/scale.py [SMALL LARGE]
    python benchmarks/scale.py --baseline CHECKOUT [SIZE]

One kernel is compiled; the other entries are copies of it under other requests. Needs about
12 kB of disk for each entry. Exits 1 if a command misses its target.
"""

import argparse
import multiprocessing
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from measure import KCACHE, median, run

from kcache.model import entryfile
from kcache.store.files import Store
from kcache.util import blobs

MOST_MEGABYTES = 300
LINEAR_SLACK = 1.1  # for noise between single runs


def fill(store, count):
    (path,) = store.glob("v2/entries/*/*/*")
    entry = entryfile.decode(blobs.of(path.read_bytes()))
    for number in range(count - 1):
        request = replace(entry.inputs.request, source=f"{entry.inputs.request.source}// {number}")
        digests = {"request_digest": request.digest, "source_digest": request.source_digest}
        head = replace(entry, name=f"kernel_{number % 5000}", **digests)
        copy = entryfile.create(head, entry.inputs._replace(request=request), entry.files)
        (folder := Path(Store(str(store)).folder(request.digest, copy.bucket))).mkdir(parents=True)
        (folder / copy.key).write_bytes(copy.file.read())


def measure(count, tree=None):
    with tempfile.TemporaryDirectory() as folder:
        store, source = Path(folder, "store"), Path(folder, "k.cu")
        source.write_text('extern "C" __global__ void k(float* x) { *x += 1; }')

        def kcache(*arguments, repeat=1):
            env = {"KCACHE_DIR": store} | ({"PYTHONPATH": tree} if tree else {})
            return median([run([*KCACHE, *arguments], env) for _ in range(repeat)])

        kcache("build", source, "--arch=90")
        (path,) = store.glob("v2/entries/*/*/*")
        # In another process, since a child's peak memory starts from its parent's.
        (filler := multiprocessing.Process(target=fill, args=(store, count))).start()
        filler.join()
        (store / "v2/index.sqlite").unlink()
        return {
            "index rebuild": kcache("list", "--limit=1"),
            "hit": kcache("build", source, "--arch=90", repeat=11),
            "list --limit 50": kcache("list", "--limit=50", repeat=11),
            "inspect KEY": kcache("inspect", path.name[:12], repeat=11),
            "list --json": kcache("list", "--json"),
            "verify": kcache("verify"),
            "prune, nothing": kcache("prune"),
            "prune, half": kcache("prune", f"--max-size={count * path.stat().st_size // 2}B"),
        }


def compare(count, baseline):
    """Measure this tree and the baseline in turn, twice, and print each one's best times."""
    turns = [measure(count, tree) for tree in (None, baseline) * 2]
    print(f"{'':<17}{'now':>10}{'baseline':>10}{'change':>9}")
    for name in turns[0]:
        now, then = (min(turn[name].wall for turn in turns[first::2]) for first in (0, 1))
        print(f"{name:<17}{now:8.2f} s{then:8.2f} s{now / then - 1:+9.1%}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[20_000, 200_000])
    parser.add_argument("--baseline", type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    sizes = arguments.sizes
    if arguments.baseline:
        return compare(sizes[0], arguments.baseline)
    small, large = map(measure, sizes)
    print(f"{'':<17}{sizes[0]:>10,}{sizes[1]:>10,}   ratio  target  memory")
    missed = False
    for name in small:
        ratio = large[name].wall / small[name].wall
        is_constant = name in ("hit", "list --limit 50", "inspect KEY")
        target = 1.5 if is_constant else sizes[1] / sizes[0]
        misses = ratio > target * (1 if is_constant else LINEAR_SLACK)
        misses |= large[name].megabytes > MOST_MEGABYTES
        missed |= misses
        print(
            f"{name:<17}{small[name].wall:8.2f} s{large[name].wall:8.2f} s{ratio:8.2f}{target:8.1f}"
            f"{large[name].megabytes:5.0f} MB{'  MISSED' * misses}"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
