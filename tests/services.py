"""The service's work in the test's own process, where faults can be injected and locks watched."""

import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

from kcache.clients import registry
from kcache.ipc.messages import MessageType
from kcache.service.main import Service
from kcache.service.workers import Workers
from kcache.util.serialization import encode


@contextmanager
def service_in_this_process():
    """Yield `get(job, options)`, which returns the head of a one-slot service's reply."""
    with closing(Service(Workers(registry.find))) as service:

        def get(job, options, check=lambda: None):
            head = json.loads(json.dumps({"job": encode(job), "options": encode(options)}))
            return service.handle(
                MessageType.GET, head, b"", SimpleNamespace(cpus=[0], check=check)
            )[0]

        yield get
