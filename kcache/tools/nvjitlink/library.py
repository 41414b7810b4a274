"""A ctypes wrapper for the nvJitLink functions that one link needs."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kcache.tools.nvjitlink import inputs
from kcache.util import text

_NUMBERS = {kind: number for number, kind in inputs.KINDS.items()}
# The logs come first, since a getter that fails may add to them.
_GETTERS = {
    "info log": "InfoLog",
    "error log": "ErrorLog",
    "cubin": "LinkedCubin",
    "ptx": "LinkedPtx",
}


class LinkFailed(Exception):
    """An nvJitLink function returned a status other than success."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"nvJitLink{function} failed with status {status}")
        self.status = status


class LinkHandle:
    """One nvJitLink handle. Every method but `outputs` and `destroy` may raise LinkFailed."""

    def __init__(self, library: ctypes.CDLL, major_version: int) -> None:
        self._library = library
        self._major_version = major_version
        self._handle = ctypes.c_void_p()
        self._given: list[bytes] = []  # nvJitLink keeps pointers into these

    def _call(self, name: str, *arguments: Any) -> None:
        # Old releases export only versioned names. Every release has those of its X.0.
        function = getattr(self._library, f"nvJitLink{name}", None)
        function = function or self._library[f"__nvJitLink{name}_{self._major_version}_0"]
        if status := function(*arguments):
            raise LinkFailed(name, status)

    def create(self, options: Sequence[str]) -> None:
        words = (ctypes.c_char_p * len(options))(*map(text.encode, options))
        self._call("Create", ctypes.byref(self._handle), len(options), words)

    def add(self, kind: str, name: str | None, data: bytes) -> None:
        data = data.rstrip(b"\0") + b"\0" if kind == "ptx" else data
        named = None if name is None else text.encode(name)
        self._given += [data, named or b""]
        self._call("AddData", self._handle, _NUMBERS[kind], data, ctypes.c_size_t(len(data)), named)

    def complete(self) -> None:
        self._call("Complete", self._handle)

    def outputs(self) -> dict[str, bytes]:
        """Return both logs, the cubin and the PTX, by their kinds in `_GETTERS`.

        If a getter fails, its status byte is under `KIND status` instead. `KIND written` holds the
        number of bytes that a getter wrote, if that differs from the size that it reported. The
        result is empty if there is no handle.
        """
        outputs = {}
        for kind in _GETTERS if self._handle else ():
            try:
                outputs[kind], written = self._output(kind)
            except LinkFailed as error:
                outputs[f"{kind} status"] = bytes([error.status])
            else:
                if written != len(outputs[kind]):
                    outputs[f"{kind} written"] = struct.pack("<Q", written)
        return outputs

    def _output(self, kind: str) -> tuple[bytes, int]:
        size, untouched = ctypes.c_size_t(), b"\xff"
        self._call(f"Get{_GETTERS[kind]}Size", self._handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(untouched * (size.value + 1), size.value + 1)
        self._call(f"Get{_GETTERS[kind]}", self._handle, buffer)
        written = len(buffer.raw.rstrip(untouched)) if kind.endswith("log") else size.value
        return buffer.raw[: min(written, size.value)].ljust(size.value, b"\0"), written

    def destroy(self) -> None:
        if self._handle:
            with suppress(LinkFailed):
                self._call("Destroy", ctypes.byref(self._handle))
