"""A link's chain: for each input, a digest of that input and all inputs before it.

nvJitLink compiles PTX as it is added, so the C library must know at each input whether the real
library would accept it and print nothing. A stored link leaves a small *step* entry for each such
input, keyed by the chain up to there. Looking a step up costs the same however long the link is.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from kcache.model import entryfile, targets
from kcache.model.entry import Entry, Head, Includes, Inputs
from kcache.model.request import Compiler, Job, Request, digest_of

STEPS = "steps"  # the kind of a link's output that lists the chains of its steps, one a line
# A worker's answer for a step: the input was accepted with nothing printed; it was not; or the link
# so far is not open in that worker.
SILENT, NOT_SILENT, NOT_OPEN = b"yes", b"no", b"not open"


def extended(chain: str, inputs: Iterable[tuple[str, str | None, bytes]]) -> str:
    """Return `chain` extended by these (kind, name, bytes) inputs. A link starts with chain ""."""
    for kind, name, data in inputs:
        data = data.rstrip(b"\0") if kind == "ptx" else data
        # Leave out the name's folder: it shows only in messages, and a step prints none.
        name = "" if name is None else f"/{name.rpartition('/')[2]}"
        digest = hashlib.sha256(data).hexdigest()
        chain = digest_of([("after", chain), ("kind", kind), ("name", name), ("data", digest)])
    return chain


def step_request(link: Request, chain: str) -> Request:
    """Return the request that keys the step at `chain`, with the options and target of `link`."""
    arch = targets.with_output(link.arch, targets.ADDED)[0]
    return Request("", link.options, arch, targets.ADDED, paths=(chain,))


def step_entries(link: Entry) -> list[Entry]:
    return [_step_entry(link, chain) for chain in link.output(STEPS).decode().split()]


def _step_entry(link: Entry, chain: str) -> Entry:
    request = step_request(link.inputs.request, chain)
    context = link.built.context._replace(search=(), packages=(), spellings=(), spelled_from="")
    job = Job(request, context, link.name, Compiler(link.tool, "", link.compiler))
    head = Head.of(job, Includes(), 0, unset_variables=link.unset_variables)
    # With the link's time and host, the same link always gives the same file.
    built = head.built._replace(time=link.built.time, host=link.built.host)
    return entryfile.create(replace(head, built=built), Inputs(request), {request.emit: SILENT})
