"""What an artifact's validity needs, but the framework's own key leaves out."""

import os
import re
import sysconfig
from contextlib import suppress
from functools import cache

from kcache.model.request import hashed
from kcache.util import driver


@cache
def of_host_code() -> dict[str, str]:
    glibc = "none"
    with suppress(ValueError, OSError):
        glibc = str(os.confstr("CS_GNU_LIBC_VERSION")).removeprefix("glibc ")
    python = str(sysconfig.get_config_var("SOABI"))
    return {"platform": sysconfig.get_platform(), "glibc": glibc, "Python": python}


@cache
def of_cpu_code() -> dict[str, str]:
    """Return the conditions of host code that may use every instruction of this very CPU."""
    with open("/proc/cpuinfo") as file:
        features = re.search(r"(?m)^(?:flags|Features)\s*:(.*)", file.read(1 << 14))
    return of_host_code() | {"CPU": hashed(features[1] if features else "")}


@cache
def of_a_tuning(device: int | None = None) -> dict[str, str]:
    """Return the model of a GPU, or of all the visible ones if `device` is None."""
    gpus = driver.gpus()
    chosen = gpus if device is None else gpus[device : device + 1]
    return {"GPU": ", ".join(sorted({gpu.name for gpu in chosen})) or "none"}
