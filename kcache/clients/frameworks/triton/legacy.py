"""Serve the Triton kernels that release 0.3.0 stored as artifacts, under Triton's own key."""

import json

from kcache.clients.frameworks.adapter import components
from kcache.model.artifact import ArtifactRequest, Kind
from kcache.model.reasons import Miss
from kcache.model.request import TRITON, Job
from kcache.tools.triton import ir
from kcache.tools.triton.outputs import Stages


def kernel(job: Job, key: str, stage: str) -> dict[str, bytes] | Miss | None:
    """Return the files, by extension, of the kernel under Triton's `key`, if it has the job's IR.

    `stage` is the extension of the IR's file. Count the hit. If there is only a kernel that can't
    be used, return the reason for the miss.
    """
    parts = components()
    request = ArtifactRequest(TRITON, Kind.KERNEL, key, job.name, "", versions=job.context.versions)
    for found in parts.artifacts.candidates(request, dict):
        files = {name.rpartition(".")[2]: data for name, data in found.artifact.files.items()}
        held = ir.without_paths(files.get(stage, b"").decode(errors="replace"))[0]
        if held == job.request.source:
            parts.reporter.artifact_used(*found, request.context)
            return files
    if not any(store.artifacts.candidates(request.digest) for store in parts.stores):
        return None
    from kcache.cache.explain.details import LEGACY_MISS

    return LEGACY_MISS


def stages(files: dict[str, bytes], option_names: set[str]) -> Stages:
    """Return the stages in the files of Triton's folder, which are given by extension."""
    metadata = json.loads(files.pop("json"))
    # Of the options, a stage may have changed only these.
    given = {"target", *option_names} - {"num_warps", "cluster_dims"}
    results = {name: data if name == "cubin" else data.decode() for name, data in files.items()}
    return Stages(results, {name: x for name, x in metadata.items() if name not in given})
