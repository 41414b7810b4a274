"""Which of the artifacts of release 0.3.0 can be shown to be right.

That release took each framework's key as complete, and stored what it found in their folders.
"""

from kcache.cache.artifacts import Found
from kcache.clients.frameworks.adapter import components
from kcache.model.artifact import ArtifactRequest, Kind
from kcache.model.reasons import Miss
from kcache.model.request import TRITON, Job


def was_seen_compiled(found: Found) -> bool:
    """Return False for an artifact that came from a framework's folder, and so may be damaged.

    Only those have no compile time. So has every autograd graph, but that holds no kernel.
    """
    stored = found.artifact
    return not stored.is_legacy or stored.built.seconds > 0 or stored.request.kind is Kind.AUTOGRAD


def triton_kernel(job: Job, key: str, stage: str) -> dict[str, bytes] | Miss | None:
    """Return the files, by extension, of the kernel under Triton's `key`, if it has the job's IR.

    `stage` is the extension of the IR's file. Count the hit. If there is only a kernel that can't
    be used, return the reason for the miss.
    """
    from kcache.tools.triton import ir

    request, miss = ArtifactRequest(TRITON, Kind.KERNEL, key, job.name, ""), None
    for found in components().artifacts.candidates(request, dict):
        files = {name.rpartition(".")[2]: data for name, data in found.artifact.files.items()}
        held = ir.without_paths(files.get(stage, b"").decode(errors="replace"))[0]
        if held == job.request.source and was_seen_compiled(found):
            components().reporter.artifact_used(
                *found, request._replace(versions=job.context.versions).context
            )
            return files
        from kcache.cache.explain.artifacts import LEGACY_MISS

        miss = LEGACY_MISS._replace(nearest=found.artifact.key)
    return miss
