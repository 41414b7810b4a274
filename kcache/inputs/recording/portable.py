"""Convert paths to and from a portable form, which stays valid on another machine.

That is `./a/b` or `../a/b`, relative to the recording's folder, or `package:name/inside/it`. A
command's paths may also start with one of the words in `_user_folders`.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from kcache.store.folder import SHARED
from kcache.util import caller, text

if TYPE_CHECKING:  # a command's hit names its compiler, and does without the schema
    from kcache.inputs.recording.schema import Record

JOURNAL_ENDING = f"/{SHARED}/misses.jsonl"  # the journal's path below a store's root

_PACKAGE = "package:"


def encode(path: str, home: str) -> str | None:
    """Return a path's portable form, in which relative paths start at the folder `home`.

    Return None unless the path is in a Python package, or is below `home`, or both it and `home`
    are below the working directory. A working directory of `/` or `~` does not count.
    """
    if packaged := in_a_package(path):
        return packaged
    if (inner := _inside(path, home)) is not None:
        return f"./{inner}"
    cwd = "/"
    with suppress(FileNotFoundError):
        cwd = caller.cwd()
    is_project = cwd not in ("/", os.path.expanduser("~"))
    if is_project and _inside(path, cwd) is not None and _inside(home, cwd) is not None:
        return os.path.relpath(os.path.realpath(path), os.path.realpath(home))
    for name, folder in _imported_packages():  # an editable install, or one on PYTHONPATH
        if (inner := _inside(path, folder)) is not None:
            return f"{_PACKAGE}{name}/{inner}"
    return None


def anywhere(path: str, home: str) -> str:
    """Like `encode`, but also for a path in one of `_user_folders`. Any other stays as it is.

    The rest of the path keeps its spelling, since a command's output may show that.
    """
    if "//" in path or "/./" in f"{path}/":  # which `decode` would tidy
        return path
    for site in (site for site in sys.path if site.endswith("-packages")):
        if path.startswith(f"{site}/"):
            return _PACKAGE + path[len(site) + 1 :]
    folders = {".": home} | _user_folders()
    found = [
        (word, path[len(x) :]) for word, x in folders.items() if f"{path}/".startswith(f"{x}/")
    ]
    word, rest = min(found, key=lambda each: len(each[1]), default=("", path))
    return word + rest


def _user_folders() -> dict[str, str]:
    """Return the folders that libraries generate files in, and that of Python's own headers."""
    variables = caller.environments()[-1] if caller.environments() else os.environ
    found = {"$HOME": variables.get("HOME", ""), "$TMPDIR": variables.get("TMPDIR") or "/tmp"}
    found["$PYTHON"] = "" if sys.base_prefix.startswith("/usr") else sys.base_prefix
    return {word: folder.rstrip("/") for word, folder in found.items() if folder.strip("/")}


def in_a_package(path: str) -> str:
    """Return the `package:` form of a path, or "" if it is not below a site-packages folder."""
    inners = (_inside(path, site) for site in sys.path if site.endswith("-packages"))
    return next((_PACKAGE + inner for inner in inners if inner), "")


def decode(portable: str, home: str) -> str | None:
    """Return the absolute path for a portable one, or None if it names a package that is not here.

    Relative paths start at the folder `home`. The result need not exist. No package is imported.
    """
    if portable.partition("/")[0] == "..":  # `encode` derived this from the real paths
        return os.path.normpath(os.path.join(os.path.realpath(home), portable))
    if (word := portable.partition("/")[0]) in ("$HOME", "$TMPDIR", "$PYTHON"):
        return text.absolute(
            f".{portable[len(word) :]}", _user_folders().get(word, sys.base_prefix)
        )
    if not portable.startswith(_PACKAGE):
        return text.absolute(portable, home)
    name, _, inner = portable.removeprefix(_PACKAGE).partition("/")
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    locations = (spec and spec.submodule_search_locations) or ()
    folders = [*locations, *(f"{entry}/{name}" for entry in sys.path)]
    paths = [text.absolute(inner, os.path.abspath(f)) for f in folders if os.path.exists(f)]
    return next(filter(os.path.exists, paths), paths[0] if paths else None)


def _inside(path: str, folder: str) -> str | None:
    """Return `path` relative to `folder`: "" for the folder itself, and None if it is outside."""
    for resolve in (os.path.normpath, os.path.realpath):
        inner = os.path.relpath(resolve(path), resolve(folder))
        if inner.split("/")[0] != "..":
            return "" if inner == "." else inner
    return None


def _imported_packages() -> Iterator[tuple[str, str]]:
    for name, module in list(sys.modules.items()):
        if "." not in name:
            for folder in getattr(module, "__dict__", {}).get("__path__") or ():
                yield name, folder


def relative_paths(record: "Record") -> list[str]:
    """Return the `./` and `../` paths among the source files and folders of a record and its parts.

    These are the paths that should exist, unlike a name that a program gave to a source string.
    """
    paths = list(record.get("include", ()))
    paths += (record.get("file", ""), record.get("line", ""), record.get("cwd", ""))
    paths += (path for part in record.get("parts", {}).values() for path in relative_paths(part))
    return [path for path in (*paths, *record.get("hashes", ())) if path.startswith(".")]


def home(record: "Record", file: str) -> str:
    """Return the folder at which the relative paths of a record in `file` start.

    That is the record's `home` field, which the journal writes, or else the folder of `file`. If
    the journal was copied out of its store, the copy's folder and then the working directory are
    preferred to the field, provided that all of the record's relative paths exist there.
    """
    beside = os.path.dirname(file)
    if "home" not in record:
        return beside
    homes = () if file.endswith(JOURNAL_ENDING) else (beside, os.getcwd())
    paths = relative_paths(record)
    fitting = (h for h in homes if all(os.path.exists(f"{h}/{path}") for path in paths))
    return os.path.abspath(next(fitting, record["home"]))
