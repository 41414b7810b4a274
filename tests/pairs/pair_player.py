"""Run generated programs one after another, and write a hash of each result to a JSON file.

    python pair_player.py FILE MODULE...

They share one process, since importing a framework takes longer than most of their compiles.
"""

import hashlib
import importlib
import json
import os
import sys


def result_of(name):
    try:
        return hashlib.sha256(repr(importlib.import_module(name).run()).encode()).hexdigest()[:16]
    except Exception as error:
        return f"error: {type(error).__name__}: {str(error)[:300]}"


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = True  # an edit within the same second would go unnoticed
    with open(sys.argv[1], "w") as file:
        json.dump({name: result_of(name) for name in sys.argv[2:]}, file)
