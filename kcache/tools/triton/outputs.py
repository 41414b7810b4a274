"""The outputs of a Triton entry besides its cubin: the text of each stage, and the metadata."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from kcache.model.entry import Entry

_METADATA = "metadata"


class Stages(NamedTuple):
    """All that Triton's back end gives for a kernel."""

    results: Mapping[str, str | bytes]  # by the stage's name, such as "ptx" or "cubin"
    metadata: Mapping[str, Any]  # the fields that the stages have set, such as `shared`


def packed(stages: Stages) -> dict[str, bytes]:
    """Return the outputs by kind. The texts are deflated, since they are ten times the cubin."""
    results = {**stages.results, _METADATA: json.dumps(stages.metadata, default=vars)}
    return {
        k: zlib.compress(v.encode(), 1) if isinstance(v, str) else v for k, v in results.items()
    }


def unpacked(entry: Entry) -> Stages:
    texts = {kind: zlib.decompress(data).decode() for kind, data in entry.other_outputs.items()}
    metadata = json.loads(texts.pop(_METADATA))
    return Stages({**texts, entry.emit: entry.binary}, metadata)
