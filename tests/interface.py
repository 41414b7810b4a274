"""Prints the public interface of the kcache that it imports: names, arguments, flags and JSON.

Each tests/fixtures/interface-VERSION.txt is what it printed for that release.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from enum import EnumType
from pathlib import Path

import kcache

FIXTURES = Path(__file__).resolve().parent / "fixtures"
COMMANDS = ["build", "warm", "list", "inspect", "prune", "verify", "stats", "doctor", "run"]
COMMANDS += ["export", "import", "push", "pull", "enable", "disable", "diff"]
CALLS = [
    *["build k.cu --arch=90"] * 2, "warm --pin=p", "warm --check --arch=80", "list", "export b",
    "import b", "inspect k.cu --arch=80 --source --log", "stats", "doctor", "push",
    "warm r.jsonl --arch=90 --strict --cache-dir=s", "inspect r.jsonl --arch=90 --cache-dir=s",
    "warm --from-store --arch=89 --cache-dir=s", "warm --pin=p --cache-dir=s",
    "warm r.jsonl --arch=90 --pin=q --cache-dir=s", "diff p q --cache-dir=s",
    "inspect --misses misses.jsonl", "prune --cupy-cache --dry-run", "edit",
    "inspect k", "damage", "verify", "prune", "list --sort=wrong",
]  # fmt: skip


def signature(name, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        place = f"at {position}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        default = "" if p.default is p.empty else f" = {p.default!r}"
        yield f"{name}: {p.name}{default} ({place})"


def library():
    for name in kcache.__all__:
        yield f"kcache.{name}"
        value = getattr(kcache, name)
        is_an_enum = isinstance(value, EnumType)  # whose signature is Python's, and varies with it
        if not (name.endswith("Error") or name == "Module" or is_an_enum):
            yield from signature(name, value)
        for base in getattr(value, "__mro__", ()):
            yield f"{name} is a {base.__name__}"
        for member, function in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield f"{name}.{member}"
                if inspect.isfunction(function):
                    yield from signature(f"{name}.{member}", function)
    with kcache.Cache() as cache:
        (outcome,) = cache.build("k.cu", arch="86")
    for field, value in vars(outcome).items():
        yield f"outcome.{field}: {type(value).__name__ if not isinstance(value, str) else 'str'}"
    yield f"outcome: {outcome.status} from {outcome.origin} as {outcome.reason.split()[0]}"


def fields(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from fields(f"{path}[]", item)
    is_word = re.search(r"\.(status|state|origin|kind|emit)$", path) and "doctor" not in path
    kind = "number" if type(value) in (int, float) else type(value).__name__
    if not path.endswith(".remedy"):  # which is null or text, depending on the machine
        yield f"{path}: {value if is_word else kind}"


def commands():
    def run(*arguments):
        command = [sys.executable, "-m", "kcache", *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    for command in COMMANDS:
        flags = re.findall(r"(?m)^  (-\S+(?:, -\S+)?)", run(command, "--help").stdout)
        yield from (f"{command} {flag}" for both in flags for flag in both.split(", "))
    for call in CALLS:
        if call == "edit":
            Path("v.h").write_text("// another")
        elif call == "damage":
            os.truncate(next(Path("store").glob("v2/entries/*/*/*")), 9)
        else:
            result = run(*call.split(), "--json")
            yield f"{call}: exits {result.returncode}"
            yield from fields(call, json.loads(result.stdout))


def copy_recordings():
    """Copy a recording and a journal, so that their kernels can be built with any CuPy and CUDA."""
    recording = (FIXTURES / "format-1/app.kcache.jsonl").read_text()
    Path("r.jsonl").write_text(re.sub(r'\{"cupy": .*\n', "", recording))
    journal = (FIXTURES / "0.2.0/deployed/misses.jsonl").read_text()
    library = r'"client": "ctypes", "library": "[^"]*libnvrtc[^"]*", '
    Path("misses.jsonl").write_text(re.sub(library, "", journal, count=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"KCACHE_DIR": "store", "KCACHE_REMOTE": f"file://{folder}/remote"}
        os.mkdir("remote")
        Path("k.cu").write_text('#include "v.h"\nextern "C" __global__ void k() {}')
        Path("v.h").write_text("")
        Path("kcache.toml").write_text('[[kernel]]\nsource = "k.cu"\narch = "90"')
        copy_recordings()
        shutil.copytree(FIXTURES / "format-1/include", "include")
        print("\n".join(sorted({*commands(), *library()})))
