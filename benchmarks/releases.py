"""What signatures, `pull` and `auto_prune` cost, each beside its peer in the same run.

    python benchmarks/releases.py [ENTRIES_IN_THE_LARGE_STORE]

Needs the sign and remote extras, `openssl`, and no GPU. With KCACHE_REMOTE set, that remote is used
in place of a folder. Exits 1 if a target is missed.
"""

import json
import os
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

from measure import KCACHE, in_turns, run
from scale import fill

KERNELS = 1000
SOURCE = 'extern "C" __global__ void k(float* x) { *x += %d; }'
# A start with a thousand hits. The time from the import of kcache on goes to stderr.
START = f"""
import sys, time
started = time.perf_counter()
import kcache
outcomes = kcache.Cache().build(*({SOURCE!r} % n + "\\n" for n in range({KERNELS})), arch="90")
assert sys.argv[1:] in ([], list({{outcome.origin for outcome in outcomes}}))
print(time.perf_counter() - started, file=sys.stderr)
"""


def verdict(label, ours, peers, is_met, target):
    print(f"{label:<34}{ours:8.3f} s{peers:8.3f} s{ours / peers:7.3f}x  {target}", end="")
    print("" if is_met else "  MISSED", flush=True)
    return is_met


def releases(folder):
    run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", key := folder / "ci.pem"])
    run(["openssl", "pkey", "-in", key, "-pubout", "-out", folder / "ci.pub"])
    remote = {"KCACHE_REMOTE": os.environ.get("KCACHE_REMOTE") or f"file://{folder}/remote"}
    trusting = {"KCACHE_TRUSTED_KEYS": folder / "ci.pub"}
    (recording := folder / "app.jsonl").write_text(
        '{"format": "kcache-recording", "version": 1}\n'
        + "".join(json.dumps({"source": SOURCE % -n}) + "\n" for n in range(KERNELS))
    )
    warm, layer = [*KCACHE, "warm", recording, "--arch=90"], {"KCACHE_DIR": folder / "layer"}
    local = {"KCACHE_REMOTE": ""}
    run([*warm, "--pin=v1"], layer | local)
    run([*KCACHE, "push", "--pin=v1", "--sign", key], layer | remote)

    built = {"KCACHE_DIR": folder / "built"} | local
    run([sys.executable, "-c", START], built)
    run([*KCACHE, "export", bundle := folder / "b.kcache"], built)
    image = {"KCACHE_DIR": folder / "image"}
    run([*KCACHE, "import", bundle, "--pin=v1"], image)
    run([*KCACHE, "export", bundle, "--pin=v1", "--sign", key], image)

    def on_a_new_node(command, env):
        shutil.rmtree(folder / "node", ignore_errors=True)
        return run(command, {"KCACHE_DIR": folder / "node"} | env)

    start, layered = [sys.executable, "-c", START, "layer"], {"KCACHE_LAYERS": folder / "image"}
    signed, plain = in_turns(
        21,
        lambda: on_a_new_node(start, local | layered | trusting),
        lambda: on_a_new_node(start, local | layered),
    )
    added = signed.inner - plain.inner
    label = f"A signed layer adds {added * 1000:.0f} ms"
    yield verdict(label, signed.inner, plain.inner, added < 0.05, "under 50 ms more")
    pull, fetch = in_turns(
        5,
        lambda: on_a_new_node([*KCACHE, "pull", "v1"], remote | trusting),
        lambda: on_a_new_node(warm, remote),
    )
    yield verdict("pull, beside warm", pull.wall, fetch.wall, pull.wall <= fetch.wall, "at most 1")


def eviction(folder, entries):
    store, numbers = folder / "large", count()
    env = {"KCACHE_DIR": store, "KCACHE_REMOTE": ""}

    def miss(settings):
        (source := folder / f"k{next(numbers)}.cu").write_text(SOURCE % next(numbers))
        return run([*KCACHE, "build", source, "--arch=90"], env | settings)

    miss({})
    (first,) = store.glob("v2/entries/*/*/*")
    full = {"KCACHE_AUTO_PRUNE": 1, "KCACHE_MAX_SIZE": f"{entries * first.stat().st_size}B"}
    fill(store, entries)
    run([*KCACHE, "prune"], env | full)
    evicting, plain = in_turns(31, lambda: miss(full), lambda: miss({}))
    label, is_met = f"A miss among {entries:,} entries", evicting.wall < 1.05 * plain.wall
    left = sum(1 for _ in store.glob("v2/entries/*/*/*"))
    assert left <= entries + 2, f"{left} entries are left, so nothing was evicted"
    yield verdict(label, evicting.wall, plain.wall, is_met, "under 1.05")


def main(entries="200000"):
    print(f"{'':<34}{'with':>10}{'peer':>10}{'ratio':>8}  target")
    with tempfile.TemporaryDirectory() as folder:
        met = [*releases(Path(folder)), *eviction(Path(folder), int(entries))]
    sys.exit(not all(met))


if __name__ == "__main__":
    main(*sys.argv[1:])
