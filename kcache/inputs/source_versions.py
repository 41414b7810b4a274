"""Stamps: the versions of the packages and files that a program took a source from.

They are no inputs of a compile. They tell when a program may have come to ask for other kernels.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from kcache.model.reasons import Change, Reason
from kcache.model.request import Job, Stamp, content_digest
from kcache.util import caller, packages, text
from kcache.util.errors import UsageError


@lru_cache(256)
def of_module(name: str, file: str) -> tuple[Stamp, ...]:
    """Empty unless an installed package has it. One in editable mode is the user's own."""
    depth = name.count(".") + 1 + file.endswith("/__init__.py")
    folder, *inner = file.rsplit("/", depth)
    release = packages.release_providing(folder, "/".join(inner)) if len(inner) == depth else None
    return (Stamp("package", f"{folder}/{release.name}", release.version),) if release else ()


@lru_cache(256)
def of_library(path: str) -> tuple[Stamp, ...]:
    """The same for a shared library."""
    start, marker, inner = path.partition("-packages/")
    folder = start + marker[:-1]
    release = packages.release_providing(folder, inner) if inner else None
    return (Stamp("package", f"{folder}/{release.name}", release.version),) if release else ()


def of_installed(package: str) -> Stamp | None:
    for folder in map(os.path.abspath, filter(None, sys.path)):
        if release := packages.release_named(folder, package):
            return Stamp("package", f"{folder}/{release.name}", release.version)
    return None


def of_file(path: str) -> Stamp | None:
    with suppress(UsageError):
        return Stamp("file", path, content_digest(text.encode(text.read(path))))
    return None


def with_named_file(job: Job) -> Job:
    """Adds the stamp of the source's file, or of the one that its leading `#line` names."""
    site = job.site
    with suppress(OSError, UsageError):
        # Another client may give any name to a source, so that file has to hold it.
        if site.client and job.request.source.strip() not in text.read(site.name):
            return job
        path = site.name if site.client else site.file or site.line
        if path and (stamp := of_file(text.absolute(path, _cwd(path)))):
            return job.stamped(*dict.fromkeys((*site.stamps, stamp)))
    return job


def _cwd(path: str) -> str:
    return "/" if path.startswith("/") else caller.cwd()


def upgrades(stamps: Iterable[Stamp]) -> Iterator[Change]:
    """Of the packages among them, each in the folder that it was in then."""
    for stamp in stamps:
        if stamp.kind == "package":
            now = packages.release_providing(
                os.path.dirname(stamp.path), f"{stamp.name}/__init__.py"
            )
            if now and now.version != stamp.version:
                yield upgrade(stamp, now.version)


def upgrade(stamp: Stamp, now: str) -> Change:
    return Change(Reason.PACKAGE, f"{stamp.name} {now}", f"was {stamp.version}")
