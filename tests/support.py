"""Helpers that drive kcache as its users do."""

import ctypes
import json
import os
import re
import shlex
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import fork_server
import pytest

import kcache
from kcache import settings
from kcache.clients import registry
from kcache.inputs import sources
from kcache.ipc.spawn import SCRIPT, Role
from kcache.model import entryfile
from kcache.store.files import decode
from kcache.util import blobs, driver

REPOSITORY = Path(__file__).resolve().parent.parent
KCACHE = [sys.executable, "-m", "kcache"]
A, B = 0x5EED1234, 0x7E57ABCD
KERNEL = '\nextern "C" __global__ void k(int* out) { *out = V; }\n'
# Keeps the preprocessor busy for hours, in little memory.
ENDLESS = "#if __INCLUDE_LEVEL__ < 9\n" + '#include "endless.cu"\n' * 30 + "#endif\n"
# For `python -c`, with the arguments N and a command: it dies at its Nth change to the store.
KILLED_AT_CALL = """if True:
    import os, sys
    from kcache.__main__ import main
    store, left = os.environ["KCACHE_DIR"], [int(sys.argv.pop(1))]
    def die_at_a_change(event, arguments):
        writes = event != "open" or arguments[2] & os.O_CREAT
        if writes and event in "open os.rename os.link os.remove os.rmdir sqlite3.connect".split():
            left[0] -= store in str(arguments[0])
            if not left[0]:
                os.kill(os.getpid(), 9)
    sys.addaudithook(die_at_a_change)
    main()
"""


def value_in(binary):
    """Which of A and B a binary of KERNEL stores."""
    (value,) = [v for v in (A, B) if v.to_bytes(4, "little") in binary or b"%d" % v in binary]
    return value


def read_entry(path):
    return entry_in(path.read_bytes())


def entry_in(data):
    return decode(blobs.of(data))


def altered(entry, binary=None, inputs=None, **changes):
    """Return a well-formed entry with another binary, other inputs or other fields."""
    outputs = dict(entry.files) | ({} if binary is None else {entry.emit: binary})
    return entryfile.create(replace(entry, **changes), inputs or entry.inputs, outputs)


def profile_of(tool="nvrtc"):
    """Return the compiler and the folders that CuPy would use here."""
    return registry.find(tool)


def gpus():
    return driver.gpus()


def nvrtc_library():
    return registry.find().compiler.path


def nvrtc_identity():
    return registry.find().compiler.identity


def jobs_of(*kernels, arch="sm_90"):
    items = sources.items(settings.load(), registry.create().profile, kernels, arch)
    return [item.job for item in items]


def needs_nvrtc(*release):
    found = tuple(map(int, re.findall(r"\d+", nvrtc_identity())[:2]))
    return pytest.mark.skipif(found < release, reason=f"needs NVRTC {release} or later")


def obey_permissions():
    """For `preexec_fn`: take from root the right to ignore file modes."""
    if os.geteuid() == 0:
        drop_capability, dac_override, dac_read_search, fowner = 24, 1, 2, 3
        for capability in (dac_override, dac_read_search, fowner):
            ctypes.CDLL(None).prctl(drop_capability, capability, 0, 0, 0)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        if int(parent) == pid and state != "Z":
            found.append(int(stat.parent.name))
    return found


def _started_as(role, store):
    """Return the ids of a store's background processes in a role. They are not our children."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
            is_ours = f"KCACHE_DIR={store}".encode() in variables
            if is_ours and f"{SCRIPT}\0{role}\0".encode() in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _environment(changes):
    return {**os.environ, **{name: str(value) for name, value in (changes or {}).items()}}


class Project:
    def __init__(self, root, store):
        self.root, self.store = root, store

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def with_header(self, value=A):
        """Write k.cu, which stores the V of v.h beside it, and a manifest that lists it."""
        self.write({"k.cu": '#include "v.h"' + KERNEL, "v.h": f"#define V {value}\n"})
        self.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "sm_90"'})

    def with_matrix(self, count):
        self.write({"k.cu": KERNEL})
        matrix = f"matrix.V = {list(range(count))}"
        self.write({"kcache.toml": f'[[kernel]]\nsource = "k.cu"\narch = "sm_90"\n{matrix}'})

    def build(self, source="k.cu", arch="sm_90", store=None, **arguments):
        """Build with a new Cache, which remembers no more than a new process would."""
        with kcache.Cache(store or self.store) as cache:
            (outcome,) = cache.build(kcache.Kernel(source, **arguments), arch=arch)
        return outcome

    def start(self, *arguments, env=None, program=KCACHE, **popen):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*program, *map(str, arguments)]
        return subprocess.Popen(command, env=_environment(env), **(pipes | popen))

    def run(self, *arguments, status=0, env=None, **keywords):
        words = list(map(str, arguments))
        if not keywords and fork_server.can_run(words, _environment(env)):
            return _checked(fork_server.run(words, _environment(env)), status)
        return finish(self.start(*arguments, env=env, **keywords), status)

    def json(self, command, *arguments, **keywords):
        return json.loads(self.run(command, "--json", *arguments, **keywords).stdout)

    def services(self):
        return _started_as(Role.SERVICE, self.store)

    def proxies(self):
        return _started_as(Role.PROXY, self.store)

    def hosts(self):
        workers = self.workers()
        return [p for p in _started_as(Role.HOST, self.store) if p not in workers]

    def workers(self):
        alike = _started_as(Role.HOST, self.store)
        return [worker for host in alike for worker in children(host)]

    def own_processes(self):
        return [*self.services(), *_started_as(Role.HOST, self.store)]

    def entry_files(self):
        return sorted(self.store.glob("*/entries/*/*/*"))

    def keys(self):
        return {path.name for path in self.entry_files()}

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.store / "v2/index.sqlite")) as db, db:
            return db.execute(statement, values).fetchall()


def cpu_ticks(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11])


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=180)
    finally:
        process.kill()
    result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
    return _checked(result, status)


def _checked(result, status):
    if status is not None:
        assert "Traceback" not in str(result.stderr), result.stderr
        assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
    return result


def counts(result):
    return result["built"], result["cached"], result["failed"]


def unwrapped(text):
    return re.sub(r"\s+", " ", text)


def named_commands(message):
    """The arguments of each `kcache ...` in a message."""
    return [shlex.split(command) for command in re.findall(r"`kcache ([^`]+)`", message)]


def node(name):
    """Return the variables of a machine with a store, a home and a temporary folder of its own."""
    root = Path(name).resolve()
    (root / "tmp").mkdir(parents=True, exist_ok=True)
    return {"KCACHE_DIR": f"{root}/store", "HOME": str(root), "TMPDIR": f"{root}/tmp"}


def released(version):
    """Unpack a release from the repository's history. Return the variables that run it."""
    commit, folder = {"0.3.0": "36f75f1"}[version], Path(f"../kcache-{version}").resolve()
    archive = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", commit, "kcache"], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs git, and the commit {commit} of this repository")
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # That release stands aside for any PyTorch after 2.14, although it works with those.
    adapter = folder / "kcache/clients/frameworks/inductor.py"
    adapter.write_text(adapter.read_text().replace('"2.14"', '"9.9"'))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def make_key(name):
    """Write NAME.pem and NAME.pub, with the commands that the manual gives."""
    openssl = partial(subprocess.run, check=True, capture_output=True)
    openssl(["openssl", "genpkey", "-algorithm", "ed25519", "-out", f"{name}.pem"])
    openssl(["openssl", "pkey", "-in", f"{name}.pem", "-pubout", "-out", f"{name}.pub"])


def pip_install(target, name, version, files):
    """Really install, or upgrade, a package made of these files."""
    metadata = f"{name.replace('-', '_')}-{version}.dist-info"
    files = files | {
        f"{metadata}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{metadata}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{metadata}/RECORD": "".join(f"{path},,\n" for path in files),
    }
    wheel = f"{target}-wheels/{metadata.removesuffix('.dist-info')}-py3-none-any.whl"
    os.makedirs(os.path.dirname(wheel), exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    flags = ["--quiet", "--no-index", "--upgrade", "--disable-pip-version-check", "--target"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, target, wheel], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(target), os.getenv("PYTHONPATH")]))}


def records_in(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()[1:]]


def write_records(path, records):
    header = {"format": "kcache-recording", "version": 4}
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in [header, *records]))
