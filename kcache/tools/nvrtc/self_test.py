"""Test that a build of NVRTC looks for files as kcache expects, since that is not documented."""

import os

from kcache.model.entry import ABSENT
from kcache.model.request import IncludeContext, Request
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc.lookups import derive
from kcache.tools.nvrtc.traced import TracedNvrtc

# The self-tests' headers ship with kcache, so that a test needs no free disk space.
SHIPPED = f"{os.path.dirname(__file__)}/self_test_headers"

_SOURCE = """
#include "near.h"
#include "/check/src/fixed.h"
#if __has_include("no.h")
#endif
"""
_FILES = ("/check/src/near.h", "/check/inc/far.h", "/check/src/fixed.h")
_EXPECTED = {
    ("beside", "near.h", "/check/src/near.h"),
    ("search", "far.h", "/check/inc/far.h"),
    ("beside", "far.h", "/check/inc/far.h"),  # far.h could have included itself with no trace
    ("absolute", "/check/src/fixed.h", "/check/src/fixed.h"),
    ("beside", "no.h", None),
    ("search", "no.h", None),
}


def tracking_works(traced: TracedNvrtc) -> bool:
    """Compile a small source, and return whether its trace gives the expected lookups."""
    substitutes = {path: f"{SHIPPED}/{os.path.basename(path)}" for path in _FILES}
    trace = Trace(IncludeContext("/check/src/check.cu", ("/check/inc",)), substitutes)
    request = Request("", (), f"compute_{traced.nvrtc.capabilities()[-1]}", "ptx")
    if traced.compile(request, _SOURCE, trace).binary is None:
        return False
    includes, copies = derive(trace, request)
    answers = {
        (kind, spelling, None if found == ABSENT else copies[found].path)
        for kind, _, spelling, found in includes.lookups
    }
    return answers == _EXPECTED and trace.read == set(_FILES)
