"""Find the files that a recorded source was read from, as in `RawKernel(open("k.cu").read())`.

While it is being recorded, a Python program notes each file that it opens for reading. The notes go
to the run's log too, since the proxy records that program's calls to the C library.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kcache.ipc import run_state
from kcache.util import text
from kcache.util.errors import UsageError

_MOST_FILES = 100_000
_NOT_SOURCES = (".py", ".pyc", ".so", ".pth")
_SOURCES = (".cu", ".cuh", ".c", ".h", ".cpp", ".hpp", ".inc")
_SIGNS_OF_CODE = ("__global__", "__device__", "#include", "#define")

_opened_here: dict[str, None] = {}
_is_watching = False


def watch() -> None:
    """Note each file that this process opens from now on."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[1] in ("r", "r+") and len(_opened_here) < _MOST_FILES:
        with suppress(Exception):  # such as a descriptor in place of a path
            path = os.path.join(os.getcwd(), os.fsdecode(arguments[0]))
            is_ignored = path.endswith(_NOT_SOURCES) or path.startswith(
                ("/proc/", "/sys/", "/dev/")
            )
            # An installed package's files are covered by its version.
            is_installed = "/site-packages/" in path or "/dist-packages/" in path
            if not (is_ignored or is_installed or path in _opened_here):
                _opened_here[path] = None
                run_state.add_event("opened", path=path)


class OpenedFiles:
    """The files that this process and the others of its run have opened."""

    def __init__(self) -> None:
        self._log = run_state.EventReader()
        self._paths: dict[str, None] = {}
        self._without_code: set[str] = set()

    def holding(self, source: str) -> Iterator[str]:
        """Yield the path of each file whose whole text is in `source`, and looks like CUDA code."""
        events = (event for event in self._log.new_events() if event["kind"] == "opened")
        self._paths |= dict.fromkeys([*(event["path"] for event in events), *_opened_here])
        for path in [path for path in self._paths if path not in self._without_code]:
            with suppress(OSError):
                if os.path.getsize(path) > 4 * len(source) + 4096:  # too long even as UTF-32
                    continue
            content = ""
            with suppress(UsageError):
                content = _without_line_directive(text.read(path)).strip()
            is_code = path.endswith(_SOURCES) or any(word in content for word in _SIGNS_OF_CODE)
            if not (content and is_code):
                self._without_code.add(path)
            elif content in source:
                yield text.absolute(path, "/")


def _without_line_directive(content: str) -> str:
    """Drop a leading `#line`, whose path a request's source no longer has."""
    return content.partition("\n")[2] if content.startswith("#line ") else content
