"""Find the user's files that define a kernel or a graph, so that a recording notices an edit."""

import os
import sys
from collections.abc import Iterable
from functools import cache
from types import CodeType, FunctionType, ModuleType

from kcache.clients.frameworks import user_code
from kcache.clients.frameworks.user_code import file_of, is_users
from kcache.inputs import source_versions
from kcache.model.request import SourceVersion


def versions(roots: Iterable[object], files: Iterable[str] = ()) -> tuple[SourceVersion, ...]:
    """Return the hashes of the user's files that define `roots`, or that are among `files`.

    `roots` are functions or code objects. The files of the modules, functions and constants that
    they name count too.
    """
    paths = dict.fromkeys(files)
    for name, value, _ in user_code.reached(roots):
        if not user_code.is_a(value, ModuleType, CodeType, FunctionType, type):
            # After `from limits import SIZE`, only the value's identity tells where it came from.
            holders = (
                m for m in user_code.users_modules() if name and vars(m).get(name, m) is value
            )
            paths.update(dict.fromkeys(map(file_of, holders)))
        paths[file_of(value)] = None
    return tuple(filter(None, (_hash(path) for path in paths if is_users(path))))


def as_loaded(known: Iterable[SourceVersion]) -> tuple[SourceVersion, ...]:
    """Return the versions, with today's hash for each file that this process has imported."""
    loaded = set(map(file_of, user_code.users_modules()))
    return tuple((each.path in loaded and _hash(each.path)) or each for each in known)


def of_the_caller() -> tuple[SourceVersion, ...]:
    """Return the hash of the nearest file on the stack that is the user's, if there is one."""
    frame = sys._getframe()
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return versions((), [frame.f_code.co_filename])


def function_at(file: str, qualified_name: str) -> object:
    """Return the function or class with this name in the module that `file` defines, or None."""
    found: object = user_code.module_at(file)
    for name in qualified_name.split("."):
        found = user_code.attributes(found).get(name)
    return found


@cache  # so that the hash is that of the code as it was loaded, as nearly as can be
def _hash(path: str) -> SourceVersion | None:
    return source_versions.of_file(os.path.abspath(path))
