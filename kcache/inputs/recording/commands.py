"""Convert between a compiler command's job and its record.

The record holds the text of every file that the command has read, apart from installed ones. So it
can be built where the library that generated those files has never run.
"""

import os
from collections.abc import Callable

from kcache.inputs import source_versions
from kcache.inputs.kernel import KernelSpec
from kcache.inputs.recording import portable, schema
from kcache.inputs.recording.schema import Record
from kcache.model import targets
from kcache.model.request import COMMAND, COMMANDS, NO_FOLDER, IncludeContext, Job

_LARGE_MEGABYTES = 600  # less is assumed of any compile
_MEGABYTES_STEP = 250  # so that two recordings of one program mostly agree


def record(job: Job, home: str) -> Record:
    """Return the record of a job from `tools/command/recording.py`, for a file in `home`."""
    request, context = job.request, job.context

    def place(path: str) -> str:
        return portable.anywhere(path, home)

    is_plain, megabytes = request.arch.startswith("sm_"), int(job.details.get("megabytes", 0))
    in_the_project = {name: path for path in context.files if (name := place(path))[0] == "."}
    versions = {name: source_versions.of_file(path) for name, path in in_the_project.items()}
    return schema.without_empty_fields(
        name=job.name,
        tool=COMMAND,
        client=COMMANDS,
        library=context.library,
        options=list(request.options),
        arch=targets.fixed_target(request.arch) if is_plain else targets.DEFAULT,
        made_for=is_plain and request.arch,
        include=list(map(place, context.search)),
        cwd=place(context.cwd),
        variables=dict(sorted((job.environment or {}).items())),
        headers={place(path): content for path, content in sorted(job.generated.items())},
        release=job.compiler.name,
        hashes={name: version.version for name, version in versions.items() if version},
        megabytes=megabytes > _LARGE_MEGABYTES and megabytes - megabytes % -_MEGABYTES_STEP,
    ) | {"source": request.source}


def spec(record: Record, options: tuple[str, ...], local_path: Callable[[str], str]) -> KernelSpec:
    """Return a record's spec. `local_path` decodes a path, and gives "" for a missing package."""

    def place(recorded: str) -> str:
        if recorded.startswith("/"):
            return recorded
        return (local_path(recorded) or NO_FOLDER) + "/" * recorded.endswith("/")

    context = IncludeContext(
        search=tuple(map(place, record.get("include", []))),
        cwd=place(record.get("cwd", "/")).rstrip("/") or "/",
        client=COMMANDS,
        library=record.get("library", COMMAND),
    )
    ours = {name: os.environ[name] for name in ("PATH", "TMPDIR") if name in os.environ}
    theirs = {k: v for k, v in record.get("variables", {}).items() if k not in ("PATH", "TMPDIR")}
    return KernelSpec(
        record["source"],
        context,
        record.get("name", "kernel"),
        options,
        headers={place(path): content for path, content in record.get("headers", {}).items()},
        default_options=False,
        default_folders=False,
        own_target=record.get("arch", ""),
        tool=COMMAND,
        recorded_target=record.get("target", ""),
        default_target=next(iter(targets.parse(record.get("made_for", ""))), targets.DEFAULT),
        seconds=min(record.get("seconds", 0), schema.MOST_SECONDS),
        environment=theirs | ours,
        details={"megabytes": str(record.get("megabytes", 0))},
    )
