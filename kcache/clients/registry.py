"""The list of clients."""

from importlib import import_module

from kcache.model.client import Client, Profile, Registry
from kcache.model.request import DEFAULT_TOOL

# The name of each client's folder here, and of its class in that folder's `client.py`.
CLIENTS = {"cupy": "CupyClient", "native": "NativeClient", "frameworks": "FrameworksClient"}


def create() -> Registry:
    return Registry(list(CLIENTS), _new_client)


def _new_client(name: str) -> Client:
    client: Client = getattr(import_module(f"kcache.clients.{name}.client"), CLIENTS[name])()
    return client


def find(tool: str = DEFAULT_TOOL, library: str = "") -> Profile:
    """Look up the compiler, options and folders that a client uses for `tool`, in a new registry.

    `library` names a program's own compiler library, or is "" for CuPy's.
    """
    return create().profile(tool, library)
