"""Measure and prune a client's own kernel cache, such as CuPy's, which grows without bound."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kcache.admin.prune import PruneOptions
from kcache.model.client import OwnCache
from kcache.store.eviction import Pruned
from kcache.util import filesystem
from kcache.util.errors import UsageError


class CachedFile(NamedTuple):
    """A file in the client's cache. `last_used` is a guess: the later of its atime and mtime."""

    last_used: float
    size: int
    path: str


def files(cache: OwnCache) -> list[CachedFile]:
    """Return the folder's regular files that match `cache.names`, least recently used first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(cache.folder) as listing:
        for child in listing:
            with suppress(FileNotFoundError):
                if re.fullmatch(cache.names, child.name) and child.is_file(follow_symlinks=False):
                    status = child.stat()
                    used = max(status.st_atime, status.st_mtime)
                    found.append(CachedFile(used, status.st_size, child.path))
    return sorted(found)


def totals(cache: OwnCache) -> tuple[int, int]:
    """Return the number of files and their size in bytes, or zeros if the folder can't be read."""
    with suppress(OSError):
        found = files(cache)
        return len(found), sum(file.size for file in found)
    return 0, 0


def prune(
    cache: OwnCache, options: PruneOptions, max_size: int, report: Callable[[CachedFile], None]
) -> Pruned:
    """Remove the files that `options` select, call `report` with each, and return the counts.

    `max_size` is the size from the settings, which applies if `options` give no size and no age.
    Raise UsageError for the options that apply only to the store.
    """
    if options.stale or options.unpin or options.is_narrowed or options.keep_pins is not None:
        flags = "--name, --client, --stale, --unpin and --keep-pins"
        raise UsageError(f"{flags} are about the store, so not for --cupy-cache")
    found, max_age, size = files(cache), options.older_than, options.size_limit(max_size)
    result = Pruned(remaining=len(found), remaining_bytes=sum(file.size for file in found))
    for file in found:
        is_old = max_age is not None and file.last_used < time.time() - max_age
        is_over = size is not None and result.remaining_bytes > size
        if not (options.everything or is_old or is_over):
            break
        try:
            with suppress(FileNotFoundError):  # another prune was quicker
                if not options.dry_run:
                    os.unlink(file.path)
        except OSError as error:
            result.undeletable[file.path] = error.strerror or str(error)
            continue
        report(file)
        result.removed += 1
        result.remaining -= 1
        result.freed_bytes += file.size
        result.remaining_bytes -= file.size
    result.disk_bytes = filesystem.disk_usage(cache.folder)
    return result
