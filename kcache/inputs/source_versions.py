"""Source versions: the versions of the packages and files that a program took a source from.

They are not inputs of a compile. A change in one shows that the program may now request different
kernels.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from kcache.model.reasons import Change, Reason
from kcache.model.request import Job, SourceVersion, content_digest
from kcache.util import caller, packages, text
from kcache.util.errors import UsageError


@lru_cache(256)
def of_module(name: str, file: str) -> tuple[SourceVersion, ...]:
    """Return a 1-tuple with the version of the package that installed a module, or () if none did.

    `name` and `file` are the module's `__name__` and `__file__`. The package's metadata must be in
    the folder that the module was imported from, so an editable install normally gives ().
    """
    depth = name.count(".") + (2 if file.endswith("/__init__.py") else 1)
    folder, *inner = file.rsplit("/", depth)
    release = packages.release_providing(folder, "/".join(inner)) if len(inner) == depth else None
    return (_of_release(folder, release),) if release else ()


@lru_cache(256)
def of_library(path: str) -> tuple[SourceVersion, ...]:
    """Return a 1-tuple with the version of the package that installed a shared library, or ()."""
    start, marker, inner = path.partition("-packages/")
    folder = start + marker[:-1]
    release = packages.release_providing(folder, inner) if inner else None
    return (_of_release(folder, release),) if release else ()


def of_installed(package: str) -> SourceVersion | None:
    for folder in map(os.path.abspath, filter(None, sys.path)):
        if release := packages.release_named(folder, package):
            return _of_release(folder, release)
    return None


def _of_release(folder: str, release: packages.Release) -> SourceVersion:
    return SourceVersion("package", f"{folder}/{release.name}", release.version)


def of_file(path: str) -> SourceVersion | None:
    with suppress(UsageError):
        return SourceVersion("file", path, content_digest(text.encode(text.read(path))))
    return None


def with_named_file(job: Job) -> Job:
    """Return the job with the hash of its source file added to `context.versions`.

    For a source string, that is the file in its leading `#line`, or under the C library the file
    that the program named it after. If there is no such readable file, the job is unchanged.
    """
    context = job.context
    with suppress(OSError, UsageError):
        # A native client may give a source any name, so check that the file contains the source.
        if context.is_native and job.request.source.strip() not in text.read(context.name):
            return job
        path = context.name if context.is_native else context.file or context.line
        if path and (dependency := of_file(text.absolute(path, _cwd(path)))):
            return job.with_versions(*dict.fromkeys((*context.versions, dependency)))
    return job


def _cwd(path: str) -> str:
    return "/" if path.startswith("/") else caller.cwd()


def upgrades(versions: Iterable[SourceVersion]) -> Iterator[Change]:
    """Yield a change for each package in `versions` whose folder has another version now."""
    for dependency in versions:
        if dependency.kind == "package":
            folder = os.path.dirname(dependency.path)
            now = packages.release_providing(folder, f"{dependency.name}/__init__.py")
            if now and now.version != dependency.version:
                yield upgrade(dependency, now.version)


def upgrade(dependency: SourceVersion, now: str) -> Change:
    return Change(Reason.PACKAGE, f"{dependency.name} {now}", f"was {dependency.version}")
