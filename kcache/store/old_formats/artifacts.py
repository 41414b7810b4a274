"""What can be told of an artifact of release 0.3.0 from its file alone.

That release took each framework's key as complete, stored what it found in their folders, and did
not look for a program's data.
"""

import math
import re

from kcache.model.artifact import Artifact, Kind
from kcache.model.request import TRITON

# In a graph's code: attention, a write to an input, or an operator that is not PyTorch's.
_BEYOND_THE_KEY = re.compile(
    r"(_attention\w*|aten\.copy_)[.(]|torch\.ops\.(?!aten\.|prims?\.|inductor|higher_order\.|_)"
)
# In a serialized HLO module: the opcode of a constant, then its shape's type and any dimensions.
_HLO_CONSTANT = re.compile(rb"(?s)\x12\x08constant\x1a.\x10.(?:\x1a([\x01-\x40])(.{1,64}))?")
_HLO_PARAMETER = b"\x12\x09parameter"
_MOST_OWN_ELEMENTS = 7


def is_unusable(stored: Artifact) -> bool:
    """Return whether this is an artifact of that release which is never served, to any program."""
    request = stored.request
    if not stored.is_legacy:
        return False
    if request.kind in (Kind.GRAPH, Kind.AUTOGRAD) and _BEYOND_THE_KEY.search(
        request.details.get("source", "")
    ):
        return True
    if (request.client, request.kind) == (TRITON, Kind.TUNING):  # perhaps by another `do_bench`
        return True
    # What came from a folder may be damaged, and has no compile time. Nor has any autograd graph,
    # but that holds no kernel.
    return not stored.built.seconds and request.kind is not Kind.AUTOGRAD


def may_have_data(legacy: Artifact) -> bool:
    """Return False if the artifact's bytes show that it holds none of a program's arrays."""
    content = b"".join(legacy.files.values())
    if legacy.request.kind is not Kind.EXECUTABLE:
        return legacy.is_host_code and b"_load_from_bytes" in content  # a pickled tensor
    shapes = [start[: size[0]] for size, start in _HLO_CONSTANT.findall(content) if size]
    # A dimension of 128 or more takes several bytes, which only makes the product larger.
    is_readable = _HLO_PARAMETER in content or _HLO_CONSTANT.search(content)
    return not is_readable or any(math.prod(shape) > _MOST_OWN_ELEMENTS for shape in shapes)
