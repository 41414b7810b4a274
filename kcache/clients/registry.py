"""The list of clients."""

from kcache.clients.cupy.client import CupyClient
from kcache.clients.native.client import NativeClient
from kcache.model.client import Profile, Registry
from kcache.model.request import DEFAULT_TOOL

CLIENTS = (CupyClient, NativeClient)


def create() -> Registry:
    return Registry(*(client() for client in CLIENTS))


def find(tool: str = DEFAULT_TOOL, library: str = "") -> Profile:
    """Return a tool's profile as a new process in this environment would find it."""
    return create().profile(tool, library)
