"""`kcache run` puts this folder on PYTHONPATH, so Pythons under it run this file at start-up.

That may be any Python from 2.7 on, so this file has no newer syntax.
"""

import os
import sys


def _run_next_sitecustomize():
    # type: () -> None
    """Import the sitecustomize that this file shadows, if any, and leave that in sys.modules."""
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if "sitecustomize" not in str(error):
            raise


if __name__ == "sitecustomize":
    _startup = __import__("_kcache_startup")
    _here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    _startup.start(os.environ.get("KCACHE_RUN_IMPORTS", "cupy.cuda.compiler=cupy"))
    _run_next_sitecustomize()
