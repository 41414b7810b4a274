"""The service's work in the test's own process, where faults can be injected and locks watched."""

import json
import os
from contextlib import closing, contextmanager
from contextvars import copy_context
from types import SimpleNamespace

from msgspec import to_builtins

from kcache.clients import registry
from kcache.ipc.messages import MessageType
from kcache.service.main import Service
from kcache.service.workers import Workers


@contextmanager
def service_in_this_process(cpus=(0,)):
    """Yield `get(job, options)`, which returns the head of the reply of a service on `cpus`."""
    with closing(Service(Workers(registry.find))) as service:

        def get(job, options, check=lambda: None):
            head = json.loads(json.dumps({"job": to_builtins(job), "options": options}))
            peer = SimpleNamespace(cpus=cpus, pid=os.getpid(), check=check)
            # The service sets its caller, which must not outlast this request.
            return copy_context().run(service.handle, MessageType.GET, head, b"", peer)[0]

        yield get
