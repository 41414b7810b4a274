"""The name of the service's socket, which decides who shares a service.

The ranks of a job share one if they agree on the store and on what matters of the state that the
service inherits from the rank that starts it. The name is in Linux's abstract namespace, so it
disappears with the service and leaves no file.
"""

import os
import re
import sys
from contextlib import suppress

from kcache.ipc import run_state
from kcache.ipc.protocol import VERSION
from kcache.model.request import digest_of

_CREDENTIALS = ("AWS_", "AZURE_", "IDENTITY_", "GOOGLE_", "GCE_", "SERVICE_ACCOUNT", "HOME")
_VARIABLES = (*_CREDENTIALS, "DASK_", "LD_", "TMPDIR", "SSL_CERT", "LC_", "LANG", "PYTHONHOME")
# These limits are ignored, since libraries often raise them after `kcache run` has started.
_OFTEN_RAISED = r"Max (open files|stack size).*"
_RIGHTS = r"(?m)^(?:Umask|Uid|Gid|Groups|CapEff|NoNewPrivs|Seccomp):.*"


def of(launcher: str, store: str) -> str:
    """Return the name of the socket at which this process's service listens, or is to listen.

    It is a hash of `launcher` (the id that a job's ranks share), the store's folder, and this
    process's Python, limits, rights, cgroup, namespaces and some environment variables.
    """
    facts = [
        launcher,
        store,
        __file__,
        os.path.realpath(sys.executable or "/"),  # `python` and `python3` are usually one file
        sys.prefix,
        str(sys.flags.utf8_mode),
        re.sub(_OFTEN_RAISED, "", _read("limits")),
    ]
    facts += re.findall(_RIGHTS, _read("status"))
    facts.append(re.sub(r"/task_\d+", "", _read("cgroup")))  # Slurm gives each rank its own
    for namespace in ("mnt", "pid", "user"):
        with suppress(OSError):
            facts.append(os.readlink(f"/proc/self/ns/{namespace}"))
    for name, value in sorted(run_state.without_hook(os.environ).items()):
        if name.startswith(_VARIABLES) or name.lower().endswith("_proxy"):
            facts.append(f"{name}={value}")
    return f"kcache-{VERSION}-{os.geteuid()}-{digest_of(('fact', fact) for fact in facts)[:32]}"


def _read(name: str) -> str:
    with suppress(OSError), open(f"/proc/self/{name}", errors="replace") as file:
        return file.read()
    return ""
