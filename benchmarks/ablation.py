"""Turn each speed mechanism off in turn, and time kcache with it beside kcache without it.

    python benchmarks/ablation.py [MECHANISM]... [-- ARGUMENTS OF compare.py]

A mechanism is turned off in a copy of the package, which compare.py then takes as its baseline. So
a change of -20% means that the mechanism saves a fifth of that row's time.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PREDICTORS, CHECKER = "service/speculation/predictors", "tools/includes/checker"


class Mechanism(NamedTuple):
    module: str
    code: str  # which turns it off, when it is appended to the module
    rows: str  # of compare.py, those that it can affect


def predictor(name, rows):
    return Mechanism(PREDICTORS, f"del {name}\n{name} = lambda *_: []", rows)


def pch_seed(module):
    others = f"[each for each in modules if each != {module!r}]"
    code = f"pch_seeds = lambda missed, modules, seeds=pch_seeds: seeds(missed, {others})"
    return Mechanism(PREDICTORS, code, "cold")


def checker_cache(attribute):
    code = f"""def check(self, *arguments, check=Checker.check):
    self.{attribute}.clear()
    return check(self, *arguments)
Checker.check = check"""
    return Mechanism(CHECKER, code, "hits,second")


WITHOUT_CONTEXTS = """from kcache.store import usage
from kcache.tools.nvrtc import tool
_target_and_context = _target_and_context.__wrapped__
tool._options_and_context = tool._options_and_context.__wrapped__
usage._as_row = usage._as_row.__wrapped__"""

MECHANISMS = {
    "recordings": predictor("from_recordings", "ahead"),
    "history": predictor("from_history", "target"),
    "cub-seed": pch_seed("cupy"),
    "ndimage-seed": pch_seed("cupyx.scipy.ndimage"),
    "toolkit-headers": checker_cache("_toolkit"),
    "include-checks": checker_cache("_fresh"),
    "contexts": Mechanism("clients/nvrtc_calls", WITHOUT_CONTEXTS, "hits"),
    "options": Mechanism("tools/nvrtc/options", "_parse = _parse.__wrapped__", "hits,second"),
}


def copy_without(mechanism, folder):
    """Copy the package into `folder`, with the mechanism turned off."""
    shutil.copytree(HERE.parent / "kcache", f"{folder}/kcache")
    with open(f"{folder}/kcache/{mechanism.module}.py", "a") as module:
        module.write(f"\n{mechanism.code}\n")
    # The service would hide a failure to import, and the mechanism would seem to gain everything.
    name = f"kcache.{mechanism.module.replace('/', '.')}"
    subprocess.run([sys.executable, "-c", f"import {name}"], cwd=folder, check=True)


def main(*words):
    end = words.index("--") if "--" in words else len(words)
    if unknown := set(words[:end]) - MECHANISMS.keys():
        sys.exit(f"there is no mechanism {min(unknown)!r}; choose from {', '.join(MECHANISMS)}")
    for name in words[:end] or MECHANISMS:
        print(f"\n==== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            copy_without(MECHANISMS[name], folder)
            flags = ["--baseline", folder, "--no-peers", "--rows", MECHANISMS[name].rows]
            command = [sys.executable, HERE / "compare.py", *flags, *words[end + 1 :]]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
