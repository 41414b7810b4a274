"""What the patches of JAX share."""

import sys
from typing import Any

from kcache.clients.frameworks.adapter import Adapter

adapter = Adapter("jax")


def private(name: str) -> Any:
    """Return one of the modules in `jax._src`, all of which `import jax` has loaded."""
    return sys.modules[f"jax._src.{name}"]
