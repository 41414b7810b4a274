"""Which folders belong to installed packages, whose files nobody edits."""

import glob
import json
import os
import sys
from contextlib import suppress
from functools import cache, lru_cache


def files(pattern: str, among: list[str] | None = None) -> list[str]:
    """Those that match it in any folder of installed packages."""
    sites = among or [folder for folder in sys.path if folder.endswith("-packages")]
    return [path for each in sites for path in glob.glob(f"{glob.escape(each)}/{pattern}")]


@lru_cache(256)
def is_installed(folder: str) -> bool:
    """A package that was installed in editable mode, or as a link, is the user's own."""
    prefix = os.path.realpath(sys.prefix)
    if "-packages/" not in folder and not folder.startswith((sys.prefix, prefix)):
        return False
    real = os.path.realpath(folder)
    for site in (os.path.realpath(path) for path in sys.path if path.endswith("-packages")):
        if real.startswith(f"{site}/"):
            return real[len(site) + 1 :].partition("/")[0] not in _editable(site)
    is_conda = os.path.isdir(f"{prefix}/conda-meta")
    return is_conda and f"{real}/".startswith((f"{prefix}/include/", f"{prefix}/targets/"))


@cache
def _editable(site: str) -> set[str]:
    """The names in `site` of editable packages. Some build systems keep copies there."""
    names: set[str] = set()
    for origin in glob.glob(f"{glob.escape(site)}/*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError, LookupError, TypeError), open(origin, "rb") as file:
            if json.load(file)["dir_info"]["editable"]:
                with open(f"{os.path.dirname(origin)}/RECORD", errors="replace") as record:
                    names.update(line.partition("/")[0] for line in record)
    return names
