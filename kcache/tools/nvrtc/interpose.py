"""Send one library's calls to libc through Python, by rewriting its table of imports.

NVRTC has no way to ask which files it looked for, so a worker listens to it instead. Nothing
outside the library is touched, and this never happens in the user's process.
"""

import ctypes
import mmap
from collections.abc import Mapping
from typing import Any

from kcache.tools import elf

libc = ctypes.CDLL(None, use_errno=True)

_RTLD_DI_LINKMAP = 2


def interpose(library: ctypes.CDLL, path: str, replacements: Mapping[str, Any]) -> None:
    """`replacements` are ctypes callbacks by name. The caller keeps them alive."""
    link_map = ctypes.POINTER(ctypes.c_size_t)()
    dlinfo = getattr(libc, "dlinfo", None) or ctypes.CDLL("libdl.so.2").dlinfo
    if dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        raise OSError(f"can't tell where {path} is loaded")
    with elf.mapped(path) as file:
        slots = [(name, link_map[0] + at) for name, at in file.imports() if name in replacements]
    for name, slot in slots:
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(ctypes.get_errno(), f"can't redirect {name}")
        pointer = ctypes.cast(replacements[name], ctypes.c_void_p)
        ctypes.c_void_p.from_address(slot).value = pointer.value
