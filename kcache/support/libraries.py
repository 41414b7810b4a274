"""kcache's own C libraries, which an install builds from native/."""

import os


def path(name: str) -> str:
    """Empty on another kind of machine, and in a source tree that was never installed."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    library = f"{package}/lib/{os.uname().machine}/{name}.so"
    return library if os.path.exists(library) else ""
