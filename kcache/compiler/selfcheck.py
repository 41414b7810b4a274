"""How NVRTC looks for files is not documented, so each build of it has to show that we know."""

import os

from kcache.compiler.session import Session
from kcache.compiler.tracer import Trace
from kcache.compiler.tracking import derive
from kcache.request import Request, Site


def tracking_works(session: Session, scratch: str) -> bool:
    files = {"src/near.h": "#include <far.h>", "inc/far.h": "// far", "src/fixed.h": "// fixed"}
    for name, content in files.items():
        os.makedirs(os.path.dirname(f"{scratch}/{name}"), exist_ok=True)
        with open(f"{scratch}/{name}", "w") as file:
            file.write(content)
    source = (
        f'#include "near.h"\n#include "{scratch}/src/fixed.h"\n#if __has_include("no.h")\n#endif\n'
    )
    request = Request(source, (), f"compute_{session.nvrtc.capabilities()[-1]}", "ptx")
    trace = Trace(Site(f"{scratch}/src/check.cu", (f"{scratch}/inc",)))
    if session.compile(request, source, trace).binary is None:
        return False
    includes, copies = derive(trace, Request("", (), request.arch, request.emit))
    answers = {
        (kind, spelling, copies[found].text if found in copies else None)
        for kind, _, spelling, found in includes.lookups
    }
    return answers == {
        ("beside", "near.h", "#include <far.h>"),
        ("search", "far.h", "// far"),
        ("beside", "far.h", "// far"),  # which far.h could have asked for unseen
        ("absolute", f"{scratch}/src/fixed.h", "// fixed"),
        ("beside", "no.h", None),
        ("search", "no.h", None),
    }
