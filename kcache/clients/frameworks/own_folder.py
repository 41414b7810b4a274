"""Read and mend the files in a framework's own cache folder, which have no checksums."""

import json
import os
import struct
from contextlib import suppress

from kcache.util import filesystem, text

_ELF = b"\x7fELF"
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
    try:
        if name.endswith((".json", ".best_config")):
            return isinstance(json.loads(data), dict)
        if not name.endswith((".cubin", ".hsaco", ".so")):
            return data.endswith(b"\n")
        # An ELF file ends with its table of segments or of sections.
        segments_at, sections_at, *sizes = struct.unpack_from("<QQ6xHHHH", data, 0x20)
    except (ValueError, struct.error):
        return False
    end = max(segments_at + sizes[0] * sizes[1], sections_at + sizes[2] * sizes[3])
    return data.startswith(_ELF) and bool(end <= len(data))
