"""Read the Triton kernels that release 0.3.0 stored as Triton's files, under Triton's own key."""

import json

from kcache.model.entry import Entry
from kcache.model.request import TRITON, Job, Request
from kcache.tools.triton import ir
from kcache.tools.triton.outputs import Stages


def job_for(job: Job, key: str) -> Job:
    """Return the job that finds the kernels under Triton's `key`."""
    request = Request(key, (), job.request.arch, "kernel", framework=TRITON)
    return job._replace(request=request, compiler=job.compiler._replace(tool=""))


def stages(entry: Entry, job: Job, first_stage: str, option_names: set[str]) -> Stages | None:
    """Return a kernel's stages, if the file of its `first_stage` holds the job's IR."""
    files = {name.rpartition(".")[2]: data for name, data in entry.files.items()}
    held = ir.without_paths(files.get(first_stage, b"").decode(errors="replace"))[0]
    if held != job.request.source:
        return None
    metadata = json.loads(files.pop("json"))
    # Of the options, a stage may have changed only these.
    given = {"target", *option_names} - {"num_warps", "cluster_dims"}
    results = {name: data if name == "cubin" else data.decode() for name, data in files.items()}
    return Stages(results, {name: x for name, x in metadata.items() if name not in given})
