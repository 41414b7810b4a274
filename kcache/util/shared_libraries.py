"""Where the system's loader would find a library, told without loading it."""

import os
import re
from contextlib import suppress


def find(name: str) -> str:
    """Empty if it would find none."""
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    paths = [os.path.abspath(f"{folder}/{name}") for folder in folders]
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        pattern = rb"\0(/[^\0]*/%s)(?=\0)" % re.escape(os.fsencode(name))
        paths += map(os.fsdecode, re.findall(pattern, file.read()))
    return next(filter(os.path.isfile, paths), "")


def cuda_root(library: str) -> str:
    """The folder of the CUDA installation that it belongs to."""
    return re.sub(r"(/targets/[^/]+)?/[^/]+/[^/]+$", "", os.path.realpath(library))
