"""Spare each process Triton's hashing of its own library, which has hundreds of megabytes."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from kcache.clients.frameworks.adapter import components, rebind
from kcache.clients.frameworks.triton.calls import adapter
from kcache.model.request import hashed
from kcache.util.stat_cache import Statuses

# Hashing imports the packages below these, so a key that was kept must import them too.
_IMPORTED = ("triton.compiler.", "triton.backends.", "triton.language.")


def install(module: ModuleType) -> None:
    """Wrap `triton_key`, if this module has it."""
    if hasattr(module, "triton_key"):

        @adapter.wrap(module, "triton_key")
        def triton_key(original: Any) -> str:
            return _key(original)

        rebind(module, "triton_key")


@cache
def _key(compute: Callable[[], str]) -> str:
    folder, statuses = os.path.dirname(str(sys.modules["triton"].__file__)), None
    with adapter.shielded():
        records = components().stores.stat_cache
        paths = sorted(_files_below(folder))
        subject = ["triton_key", hashed("\0".join(paths))]
        if kept := records.get(subject):
            key, packages = kept[1]
            for package in packages:
                importlib.import_module(package)
            return str(key)
        found = Statuses.of(paths)
        statuses = found if found.files.keys() == set(paths) else None
    key = compute()
    if statuses:
        loaded = [name for name in list(sys.modules) if name.startswith(_IMPORTED)]
        packages = [name for name in loaded if hasattr(sys.modules[name], "__path__")]
        records.put(subject, statuses, [key, packages])
    return key


def _files_below(folder: str) -> Iterator[str]:
    """Yield a package's files. In an overlay, a folder's status need not show a new one."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != "__pycache__"]
        yield from (f"{parent}/{name}" for name in files)
