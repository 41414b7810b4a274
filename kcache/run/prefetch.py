"""For `kcache run --warm`: have the service build recordings while the program starts."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from kcache.inputs.recording import jsonl
from kcache.ipc import run_state
from kcache.settings import Settings
from kcache.util import driver
from kcache.util.errors import UsageError


def start(settings: Settings, recordings: Sequence[str]) -> None:
    """Validate the recordings, and have the service start building them in the background.

    Nothing is built if the cache is frozen or `look_ahead` is off. Call this in the process that
    will exec the program or be its parent, since the program learns of the recordings from this
    process's environment.
    """
    paths = [os.path.abspath(path) for path in recordings]
    for path in paths:
        if "\n" in path:
            raise UsageError(f"{path!r} has a line break in its name")
        jsonl.read(path)
    os.environ[run_state.WARM] = "\n".join(paths)
    os.environ[run_state.LAUNCHER] = run_state.launcher()
    if settings.frozen or not settings.look_ahead:
        return
    program = os.getpid()
    try:
        child = os.fork()
    except OSError:  # at a process limit; the program's first miss will start the builds instead
        return
    if not child:
        try:
            if not os.fork():  # twice, so that the program is left with no child
                _detach()
                _tell_the_service(settings, program)
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def _detach() -> None:
    """Start a new session and close inherited files. An open pipe would keep its reader waiting."""
    os.setsid()
    for fd in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)


def _tell_the_service(settings: Settings, program: int) -> None:
    # Querying the driver and starting the service are both slow, so they run in parallel.
    gpus = ThreadPoolExecutor(1).submit(driver.gpus)

    from kcache.clients.components import Components
    from kcache.model.request import DEFAULT_TOOL

    components = Components(settings, on_behalf_of=program)
    is_empty = components.stores.are_empty()
    records = (record for path in run_state.paths_in(run_state.WARM) for record in jsonl.read(path))
    used = {(x.get("tool", DEFAULT_TOOL), x.get("library", "")) for x in records if "source" in x}
    for tool, library in used:
        profile = components.clients.profile(tool, library)
        if is_empty:
            components.service.preload(profile.compiler)
    found = [f"sm_{gpu.capability}" for gpu in gpus.result()]
    target = next(iter(found or [word for word in settings.arch if word != "native"]), "")
    components.service.expect(components.speculation(), target)
