"""NVRTC's PCH heap: the memory that a precompiled header is an image of.

For every compile, NVRTC maps a PCH into the heap in pieces of 64 kB, and then takes a page fault
for each page that it touches, which is a fifth of the compile's time. This module keeps the heap
resident, and turns each `mmap` of a piece into a read. It also asks for the same heap address in
every process, since a PCH works only at the address where it was built.
"""

import ctypes
import fcntl
import mmap
import os
from ctypes import CFUNCTYPE, c_int, c_long, c_size_t, c_void_p

from kcache.tools.nvrtc.library import Nvrtc, interpose, libc

_SIZE = 512 << 20  # of address space; CUB fills 180 MB
_ADDRESS = 1 << 38  # far from all that Linux places by itself, even with 39 bits of address
_MAP_FIXED = 0x10
_MAP = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long, use_errno=True)
_READ = CFUNCTYPE(c_long, c_int, c_void_p, c_size_t, c_long, use_errno=True)


class Heap:
    """Hooks NVRTC's `mmap`, to place the PCH heap at a fixed address and keep it resident."""

    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._start = self._dirty_end = 0
        self._real_map, self._read = _MAP(("mmap", libc)), _READ(("pread", libc))
        self._callback = _MAP(self._map)

    @property
    def is_at_its_address(self) -> bool:
        return self._start == _ADDRESS

    def reserve(self) -> bool:
        """Set the heap up. Return False if this NVRTC has no PCH support, or refuses the size.

        Call it before forking, so that all workers have the heap at one address and can share PCHs.
        """
        if not self._nvrtc.reserve_pch_heap(_SIZE):
            return False
        interpose(self._nvrtc.library, self._nvrtc.path, {"mmap": self._callback})
        # NVRTC sets the heap up on first use, and a use that fails is the quickest.
        self._nvrtc.compile("", "", ["--use-pch=/dev/null/none"], "ptx")
        return True

    def _map(self, at: int | None, size: int, access: int, flags: int, fd: int, offset: int) -> int:
        is_ours = (
            at is not None
            and self._start
            and self._start <= at <= self._start + _SIZE - size
            and access == mmap.PROT_READ | mmap.PROT_WRITE
            and flags & ~mmap.MAP_ANONYMOUS == mmap.MAP_PRIVATE | _MAP_FIXED
        )
        if at is None or not is_ours:
            is_the_heap = size == _SIZE and not self._start
            hint = at or (_ADDRESS if is_the_heap else None)
            address: int = self._real_map(hint, size, access, flags, fd, offset)
            if is_the_heap:
                self._start = self._dirty_end = address
                libc.madvise(c_void_p(address), c_size_t(size), mmap.MADV_HUGEPAGE)
            return address
        # While it builds a PCH, NVRTC takes its memory from an empty file of its own.
        if flags & mmap.MAP_ANONYMOUS or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR:
            # NVRTC wipes the whole heap after a compile; only what was handed out can be dirty.
            ctypes.memset(at, 0, max(0, min(size, self._dirty_end - at)))
            self._dirty_end = self._start if size == _SIZE else max(self._dirty_end, at + size)
            return at
        if (filled := self._read(fd, at, size, offset)) < 0:
            return -1
        ctypes.memset(at + filled, 0, size - filled)
        self._dirty_end = max(self._dirty_end, at + size)
        return at
