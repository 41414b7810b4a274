"""The outputs of a Triton entry besides its cubin: the text of each stage, and the metadata."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from kcache.model.entry import Entry

_METADATA = "metadata"


class Stages(NamedTuple):
    """All that Triton's back end gives for a kernel."""

    results: Mapping[str, str | bytes]  # by the stage's name, such as "ptx" or "cubin"
    metadata: Mapping[str, Any]  # the fields that the stages have set, such as `shared`


def packed(stages: Stages) -> dict[str, bytes]:
    """Return the files of the entry, by the stages' names."""
    results = {**stages.results, _METADATA: json.dumps(stages.metadata, default=vars)}
    return {name: x.encode() if isinstance(x, str) else x for name, x in results.items()}


def unpacked(entry: Entry) -> Stages:
    results = {name: x if name == entry.emit else x.decode() for name, x in entry.files.items()}
    return Stages(results, json.loads(results.pop(_METADATA)))
