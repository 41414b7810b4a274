"""Builds of a file that someone wants and the store lacks, and why it lacks them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kcache.engine.engine import Pipeline
from kcache.inputs import sources
from kcache.inputs.kernel import Kernel
from kcache.model.entry import Entry
from kcache.model.request import Job
from kcache.support import text
from kcache.support.errors import KcacheError
from kcache.tools.nvrtc import options


class Lack(NamedTuple):
    name: str
    arch: str
    reason: str


def by_manifest(pipeline: Pipeline, file: str) -> list[Lack]:
    """Edits are left out, since the entries' own states show those."""
    with suppress(KcacheError):  # a manifest is only a help here
        listed = sources.jobs(pipeline, ["."], (), ())
        jobs = [job for job in listed if os.path.samefile(job.site.file, file)]
        return list(_lacking(pipeline, jobs, ignored=("source", "header")))
    return []


def by_changing(pipeline: Pipeline, entry: Entry, changes: Kernel) -> list[Lack]:
    """The build that made `entry`, with the targets, folders and options of `changes` on top."""
    request, site = entry.inputs.request, entry.built.site
    toolchain = pipeline.toolchain
    asked = options.parse(changes.options).options
    replaced = {option.partition("=")[0] for option in asked}
    kept = [option for option in request.options if option.partition("=")[0] not in replaced]
    has_defaults = set(toolchain.with_default_options(request.options)) == set(request.options)
    for default in toolchain.with_default_options(()) if has_defaults else ():
        if default in kept:
            kept.remove(default)  # it is added again
    added = [text.absolute(os.fspath(folder), os.getcwd()) for folder in changes.include]
    kernel = replace(
        changes,
        arch=changes.arch or entry.arch,
        include=[*added, *(folder for folder in site.own_folders if folder not in added)],
        options=[*kept, *changes.options],
        name_expressions=request.name_expressions,
        headers=dict(request.headers),
        emit="ltoir" if entry.emit == "ltoir" else None,
        cupy_defaults=has_defaults,
    )
    return list(_lacking(pipeline, sources.jobs(pipeline, [kernel], kernel.arch, ()), ignored=()))


def _lacking(pipeline: Pipeline, jobs: list[Job], ignored: tuple[str, ...]) -> Iterator[Lack]:
    for job in jobs:
        if not pipeline.find(job, count=False):
            kind, reason, _ = pipeline.explain(job)
            if kind not in ignored:
                yield Lack(job.name, job.request.arch, reason)
