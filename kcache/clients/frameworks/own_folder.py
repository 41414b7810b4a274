"""Read and mend the files in a framework's own cache folder, which have no checksums."""

import json
import os
from contextlib import suppress

from kcache.tools import elf
from kcache.util import filesystem, text

_LIMIT = 1 << 30


def read(path: str) -> bytes | None:
    with suppress(OSError):
        return text.read_regular(path, _LIMIT)[0]
    return None


def mend(path: str, data: bytes) -> str:
    """Make `path` hold `data`, by an atomic replacement if it differs. Return `path`."""
    for is_last_try in (False, False, True):
        try:
            if read(path) != data:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with filesystem.replacing(path) as file:
                    file.write(data)
            break
        except (FileNotFoundError, FileExistsError):  # someone is deleting the folder
            if is_last_try:
                raise
    return path


def looks_whole(name: str, data: bytes | None) -> bool:
    """Return whether a file shows no sign of having been cut short."""
    if not data:
        return False
    if name.endswith((".json", ".best_config")):
        with suppress(ValueError):
            return isinstance(json.loads(data), dict)
        return False
    return (
        elf.is_whole(data) if name.endswith((".cubin", ".hsaco", ".so")) else data.endswith(b"\n")
    )
