"""For `verify --load`: load an entry on a GPU that it fits, and look up its kernels."""

from kcache import tools
from kcache.clients.library import device as devices
from kcache.clients.library.module import SharedModule
from kcache.model import targets
from kcache.model.entry import Entry
from kcache.tools import binaries
from kcache.util import driver
from kcache.util.errors import CannotCheck, LoadError


def load(entry: Entry, gpus: list[driver.Gpu]) -> None:
    if entry.failed:
        raise CannotCheck("it is a cached compile error")
    if not gpus:
        raise CannotCheck("there is no GPU here")
    if tools.named(entry.tool).needs_linking(entry.inputs.request):
        raise CannotCheck("it has to be linked first")
    fitting = [n for n, gpu in enumerate(gpus) if targets.runs_on(entry.arch, gpu.capability)]
    if not fitting:
        raise CannotCheck(f"no GPU here runs {entry.arch}")
    try:
        devices.cupy()
    except LoadError:
        raise CannotCheck("CuPy is not installed") from None
    shared = SharedModule(entry.binary, entry.lowered_names, fitting[0])
    try:
        shared.module()
        for name in binaries.kernels(entry.binary):
            shared.function(name)
    finally:
        shared.unload()
