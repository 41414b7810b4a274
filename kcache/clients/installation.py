"""For `Cache.install`: patch CuPy and the frameworks from inside a running program."""

import importlib.util
import sys

from kcache.clients import components
from kcache.clients.cupy import patches
from kcache.model.client_table import FRAMEWORKS, watched_imports


def install(chosen: components.Components) -> None:
    """Patch CuPy now, and each framework once it is imported.

    Raise LoadError if CuPy can't be imported, unless it is absent and a framework is installed.
    """
    if _has("cupy") or not _has_a_framework():
        patches.install(chosen)
    components.installed["components"] = chosen
    if "_kcache_startup" not in sys.modules:  # which `kcache run` or `enable` has started
        startup = importlib.import_module("kcache.run.site._kcache_startup")
        startup.watch_imports(watched_imports(), list(chosen.settings.enabled_clients))


def _has(package: str) -> bool:
    return bool(sys.modules.get(package) or importlib.util.find_spec(package))


def _has_a_framework() -> bool:
    return any(_has(framework.package) for framework in FRAMEWORKS.values())
