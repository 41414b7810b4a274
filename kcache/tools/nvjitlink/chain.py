"""A link's chain: for each input, a digest of that input and all inputs before it.

nvJitLink compiles PTX as it is added, so the C library must know at each input whether the real
library would accept it and print nothing. A stored link leaves a small *step* entry for each such
input, keyed by the chain up to there. Looking a step up costs the same however long the link is.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from kcache.model import entryfile, targets
from kcache.model.entry import Entry, Includes, Inputs
from kcache.model.request import Request, digest_of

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
    """Return the request that keys the step at `chain`, with the options and target of `link`.

    Release 0.2.0, which may share the store, reads it as a link with no inputs.
    """
    arch = targets.with_output(link.arch, targets.ADDED)[0]
    return Request("", link.options, arch, targets.ADDED, paths=(chain,))


def step_entries(link: Entry) -> list[Entry]:
    return [_step_entry(link, chain) for chain in link.output(STEPS).decode().split()]


def _step_entry(link: Entry, chain: str) -> Entry:
    request, includes = step_request(link.inputs.request, chain), Includes()
    context = link.built.context._replace(search=(), packages=(), spellings=(), spelled_from="")
    step = Entry(
        request_digest=request.digest,
        compiler=link.compiler,
        includes_digest=includes.digest,
        source_digest=request.source_digest,
        name=link.name,
        defines="",
        arch=request.arch,
        emit=request.emit,
        lowered_names={},
        log="",
        report="",
        built=link.built._replace(context=context, seconds=0, speculative=False, parts=()),
        binary=SILENT,
        load_inputs=lambda: Inputs(request, includes, {}),
        tool=link.tool,
        unset_variables=link.unset_variables,
    )
    return replace(step, file=entryfile.encode(step))
