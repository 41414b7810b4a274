"""How NVRTC looks for files is not documented, so each build of it has to show that we know."""

import os

from kcache.model.entry import ABSENT
from kcache.model.request import IncludeContext, Request
from kcache.tools.includes.trace import Trace
from kcache.tools.nvrtc.lookups import derive
from kcache.tools.nvrtc.session import TracedNvrtc

# These files stand in for the headers, so that a check needs no room on any disk.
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
    ("beside", "far.h", "/check/inc/far.h"),  # which far.h could have asked for unseen
    ("absolute", "/check/src/fixed.h", "/check/src/fixed.h"),
    ("beside", "no.h", None),
    ("search", "no.h", None),
}


def tracking_works(session: TracedNvrtc) -> bool:
    substitutes = {path: f"{SHIPPED}/{os.path.basename(path)}" for path in _FILES}
    trace = Trace(IncludeContext("/check/src/check.cu", ("/check/inc",)), substitutes)
    request = Request("", (), f"compute_{session.nvrtc.capabilities()[-1]}", "ptx")
    if session.compile(request, _SOURCE, trace).binary is None:
        return False
    includes, copies = derive(trace, request)
    answers = {
        (kind, spelling, None if found == ABSENT else copies[found].path)
        for kind, _, spelling, found in includes.lookups
    }
    return answers == _EXPECTED and trace.read == set(_FILES)
