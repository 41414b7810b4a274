"""Pull a release of 2 GiB, with one entry of 200 MiB, from an S3 server over a link of 20 MB/s.

    python benchmarks/large_release.py

Needs SeaweedFS (`weed`), the remote and test extras, 7 GiB of disk, and no GPU. Exits 1 if the pull
takes 600 MiB of memory or more.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from measure import KCACHE, run

from kcache.model import entryfile
from kcache.store import pins
from kcache.store.files import Store
from kcache.util import blobs

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import servers

MEBIBYTES = [200, *[12] * 154]  # of each entry
BYTES_PER_SECOND, MOST_MEBIBYTES = 20e6, 600


def fill(root):
    """Pin entries that are one compiled kernel, with other options and padded with random bytes."""
    (source := root.parent / "k.cu").write_text("__global__ void k() {}")
    run([*KCACHE, "build", source, "--arch=90", "--cache-dir", root])
    entry, keys = entryfile.decode(blobs.of_path(next(root.glob("v2/entries/*/*/*")))), []
    for number, size in enumerate(MEBIBYTES):
        request = replace(entry.inputs.request, options=(f"-DN={number}",))
        inputs = entry.inputs._replace(request=request)
        head = replace(entry, request_digest=request.digest)
        copy = entryfile.create(head, inputs, {entry.emit: os.urandom(size << 20)})
        keys.append(Store(str(root)).publish(copy).key)
    pins.write(Store(str(root)), "v1", keys)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, since a child's peak memory starts from its parent's.
        filling = multiprocessing.Process(target=fill, args=[folder / "ci"])
        filling.start()
        filling.join()
        (folder / "s3").mkdir()
        with closing(servers.SeaweedFS(folder / "s3")) as server:
            env = os.environ | server.environment | {"KCACHE_REMOTE": "s3://kernels/large"}
            push = [*KCACHE, "push", "--pin=v1", "--cache-dir", folder / "ci"]
            subprocess.run(push, env=env, check=True)
            with closing(servers.Relay(server.port, servers.throttle(BYTES_PER_SECOND))) as relay:
                env |= {"AWS_ENDPOINT_URL": relay.url, "KCACHE_DIR": f"{folder}/node"}
                started, pull = (
                    time.perf_counter(),
                    subprocess.Popen([*KCACHE, "pull", "v1"], env=env),
                )
                _, status, usage = os.wait4(pull.pid, 0)
                seconds, peak = time.perf_counter() - started, usage.ru_maxrss >> 10
        verified = subprocess.check_output([*KCACHE, "verify", "--json"], env=env)
        assert not status and json.loads(verified)["checked"] == len(MEBIBYTES)
    on_the_link = (sum(MEBIBYTES) << 20) / BYTES_PER_SECOND
    print(f"{seconds:.0f} s, where the link alone needs {on_the_link:.0f} s; peak {peak} MiB")
    sys.exit(peak >= MOST_MEBIBYTES)


if __name__ == "__main__":
    main()
