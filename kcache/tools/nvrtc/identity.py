"""Which build of NVRTC a file is, told without loading it."""

import hashlib
import struct

from kcache.model.request import Compiler
from kcache.support.errors import NoCompilerError
from kcache.tools import elf

NAME = "nvrtc"


def of(library: str) -> Compiler:
    try:
        with elf.mapped(library) as file:
            build = file.content(".note.gnu.build-id")[16:].hex()
            version = file.search(".rodata", rb"compilation tools, release [\d.]+, V([\d.]+)")
        if not build:
            with open(library, "rb") as stream:
                build = hashlib.file_digest(stream, "sha256").hexdigest()[:40]
    except (OSError, ValueError, LookupError, struct.error) as error:
        raise NoCompilerError(f"can't read {library}: {error}; reinstall it") from None
    return Compiler(NAME, library, f"NVRTC {version or 'of unknown version'} (build {build})")
