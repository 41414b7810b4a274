"""The list of clients."""

from kcache.clients.cupy.client import CupyClient
from kcache.clients.native.client import NativeClient
from kcache.model.client import Profile, Registry
from kcache.model.request import DEFAULT_TOOL

CLIENTS = (CupyClient, NativeClient)


def create() -> Registry:
    return Registry(*(client() for client in CLIENTS))


def find(tool: str = DEFAULT_TOOL, library: str = "") -> Profile:
    """Look up the compiler, options and folders that a client uses for `tool`, in a new registry.

    `library` names a program's own compiler library, or is "" for CuPy's.
    """
    return create().profile(tool, library)
