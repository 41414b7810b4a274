"""Create the classes that find compilers. One of them serves all the frameworks."""

from importlib import import_module

from kcache.model.client import Client, Profile, Registry
from kcache.model.request import DEFAULT_TOOL

# The name of each folder here, and of the class in that folder's `client.py`.
_CLASSES = {
    "cupy": "CupyClient",
    "commands": "CommandsClient",
    "native": "NativeClient",
    "frameworks": "FrameworksClient",
}


def create() -> Registry:
    return Registry(list(_CLASSES), _new_client)


def _new_client(name: str) -> Client:
    client: Client = getattr(import_module(f"kcache.clients.{name}.client"), _CLASSES[name])()
    return client


def find(tool: str = DEFAULT_TOOL, library: str = "") -> Profile:
    """Look up the compiler, options and folders that a client uses for `tool`, in a new registry.

    `library` names a program's own compiler library, or is "" for CuPy's.
    """
    return create().profile(tool, library)
