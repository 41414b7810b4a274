"""Follow a function to the code and values that it uses, without running any of it.

This finds the files that define a kernel or a graph, so that a recording can notice an edit. It
also finds the code that a program has plugged into a framework. It can't see names that are
computed, so nothing that decides a kernel's correctness may depend on it alone.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kcache.inputs import source_versions
from kcache.model.artifact import hashed
from kcache.model.request import SourceVersion
from kcache.util import packages

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_KCACHE = __file__.rpartition("/clients/")[0] + "/"
_PLAIN = (int, float, complex, str, bytes, Enum, type(None))
_CALLABLES = (FunctionType, MethodType, partial, staticmethod, classmethod, property)
_LONG_TABLE, _MOST_VALUES = 200, 20_000


def versions(roots: Iterable[object], files: Iterable[str] = ()) -> tuple[SourceVersion, ...]:
    """Return the hashes of the user's files that define `roots`, or that are among `files`.

    `roots` are functions or code objects. The files of the modules, functions and constants that
    they name count too.
    """
    paths = dict.fromkeys(files)
    for name, value in _reached(roots):
        if not _is(value, ModuleType, CodeType, FunctionType, type):
            # After `from limits import SIZE`, only the value's identity tells where it came from.
            holders = (m for m in _users_modules() if name and vars(m).get(name, m) is value)
            paths.update(dict.fromkeys(map(_file_of, holders)))
        paths[_file_of(value)] = None
    return tuple(filter(None, (_hash(path) for path in paths if is_users(path))))


def as_loaded(known: Iterable[SourceVersion]) -> tuple[SourceVersion, ...]:
    """Return the versions, with today's hash for each file that this process has imported."""
    loaded = set(map(_file_of, _users_modules()))
    return tuple((each.path in loaded and _hash(each.path)) or each for each in known)


def of_the_caller() -> tuple[SourceVersion, ...]:
    """Return the hash of the nearest file on the stack that is the user's, if there is one."""
    frame = sys._getframe()
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return versions((), [frame.f_code.co_filename])


def function_at(file: str, qualified_name: str) -> object:
    """Return the function or class with this name in the module that `file` defines, or None."""
    found: object = next((m for m in _users_modules() if _file_of(m) == file), None)
    for name in qualified_name.split("."):
        found = _attributes(found).get(name)
    return found


@cache
def is_users(file: str) -> bool:
    """Return whether a Python file exists, and belongs neither to Python nor to a package."""
    is_python = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    if is_python or file.startswith(_KCACHE) or not os.path.isfile(file):
        return False
    # `pip install --target` puts packages into any folder on the path.
    folders = (folder for folder in sys.path if folder and file.startswith(f"{folder}/"))
    inside = ((folder, file[len(folder) + 1 :]) for folder in folders if "-packages" not in folder)
    return not (packages.is_installed(file) or any(packages.release_providing(*x) for x in inside))


def foreign_functions(value: Any, owners: frozenset[str]) -> list[FunctionType]:
    """Return the functions that `value` is or wraps, except those of Python or of `owners`.

    `owners` are the names of top-level packages. An object of a foreign class stands for its
    methods.
    """
    found, seen, waiting = [], set(), [value]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        kind = value if _is(value, type) else type(value)
        if type(value) is FunctionType and _is_foreign(value.__globals__.get("__name__"), owners):
            found.append(value)
        elif _is_foreign(kind.__module__, owners):
            waiting += (x for x in vars(kind).values() if _is(x, *_CALLABLES))
        if not (found and found[-1] is value) and kind is not value:
            waiting += filter(callable, _wrapped(value))
    return found


def fingerprint(roots: Iterable[object]) -> str:
    """Return a hash of the code that `roots` reach, and of the values and variables that it reads.

    A package's code counts by the package's version.
    """
    facts: list[object] = []
    for name, value in _reached(roots):
        if _is(value, CodeType):
            constants = [_shown(each) for each in value.co_consts]
            facts.append((value.co_code, value.co_names, constants))
            if {"environ", "getenv"}.intersection(value.co_names):
                names = (each for each in value.co_consts if isinstance(each, str))
                facts.append([os.environ.get(each) for each in names])
        else:
            facts.append((name, _shown(value)))
    return hashed(repr(facts))


def _is(value: object, *kinds: type) -> bool:
    """Like `isinstance`, but without asking a proxy for its `__class__`, which runs its code."""
    return issubclass(type(value), kinds)


def _is_foreign(module: object, owners: frozenset[str]) -> bool:
    package = str(module).partition(".")[0]
    return package not in owners and package not in sys.stdlib_module_names


def _shown(value: Any) -> str:
    """Describe a value in words that are the same in every process, so without addresses."""
    if _is(value, *_PLAIN) or type(value).__name__ in ("dtype", "device", "OpOverload"):
        return repr(value)
    if type(value) in (tuple, frozenset, set):
        items = list(map(_shown, value))
        return repr(items if type(value) is tuple else sorted(items))
    named = value if _is(value, type) or callable(value) else type(value)
    module = _attributes(value).get("__name__") if _is(value, ModuleType) else None
    module = module or str(getattr(named, "__module__", ""))
    release = source_versions.of_module(module, _file_of(sys.modules.get(module)))
    name = getattr(named, "__qualname__", type(value).__name__)
    return f"{module}.{name} {[each.version for each in release]}"


def _reached(roots: Iterable[object]) -> Iterator[tuple[str, Any]]:
    """Yield each value that `roots` lead to, with its global name if it has one.

    Only the user's code is followed, and whatever wraps it.
    """
    waiting, seen = [("", root) for root in roots], {}
    for name, value in waiting:  # also visits the values that this loop appends
        yield name, value
        if id(value) in seen or _is(value, *_PLAIN) or len(waiting) > _MOST_VALUES:
            continue
        seen[id(value)] = value
        if type(value) is FunctionType and _is_followed(value.__globals__.get("__file__")):
            inner = [*(value.__defaults__ or ()), value.__kwdefaults__, *_wrapped(value)]
            waiting += [*_named_by(value.__code__, value.__globals__), *(("", x) for x in inner)]
        elif type(value) is CodeType and not name:
            modules = (m for m in _users_modules() if _file_of(m) == value.co_filename)
            waiting += _named_by(value, vars(module)) if (module := next(modules, None)) else ()
        elif not _is(value, ModuleType):
            waiting += (("", each) for each in _contents(value))


def _is_followed(file: object) -> bool:
    """Return whether a module with this `__file__` is the user's. A notebook has no file."""
    return not isinstance(file, str) or is_users(file)


def _named_by(code: CodeType, scope: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the code objects in `code`, and the globals and module attributes that they name."""
    codes = [code]
    for each in codes:  # also visits the code objects that this loop appends
        codes += (inner for inner in each.co_consts if _is(inner, CodeType))
    names = dict.fromkeys(name for each in codes for name in each.co_names)
    found, scopes = [(each.co_name, each) for each in codes], [scope]
    for namespace in scopes:  # also visits the modules that this loop appends
        for name in (name for name in names if name in namespace):
            found.append((name, value := namespace[name]))
            is_module = _is(value, ModuleType) and _is_users_module(value)
            if is_module and not any(vars(value) is each for each in scopes):
                scopes.append(vars(value))
    return found


def _contents(value: Any) -> list[Any]:
    """Return what a container, or the user's class or object, holds; else what `value` wraps."""
    if type(value) in (dict, list, tuple):
        items = [x for item in list(value.items()) for x in item] if type(value) is dict else value
        # A long table of anything else is a framework's, and grows as its modules are imported.
        return [x for x in items[:_MOST_VALUES] if len(items) < _LONG_TABLE or _is(x, *_PLAIN)]
    kind = value if _is(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    if module and (kind.__module__ == "__main__" or _is_users_module(module)):
        held = (x for name, x in _attributes(value).items() if not name.startswith("_abc"))
        return [*held, *(kind.__bases__ if kind is value else [kind])]
    return [] if kind is value else _wrapped(value)


def _wrapped(value: Any) -> list[Any]:
    """Return the values inside a function's closure, a method, a `partial` or a wrapper object."""
    kind = type(value)
    if kind is FunctionType:
        return [*_in_cells(value), *vars(value).values()]
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is MethodType:  # one that its class has generated with `exec` is in no module
        is_generated = "__name__" not in getattr(value.__func__, "__globals__", {"__name__"})
        return [value.__self__] if is_generated else [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget]
    inner = _attributes(value).values()
    # A tuner holds a `JITFunction` as `fn`, which holds the function.
    return [x for x in inner if _is(x, *_CALLABLES) or "fn" in _attributes(x)]


def _in_cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable is not set yet
            continue


def _attributes(value: Any) -> dict[str, Any]:
    """Return `vars(value)`, or {}, without running the hooks of a lazy module or a proxy."""
    try:
        return dict(vars(value) if _is(value, type) else object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _file_of(value: Any) -> str:
    """Return the file that defines a module, class, function or code object, or else ""."""
    if _is(value, CodeType):
        return str(value.co_filename)
    if _is(value, type):
        value = sys.modules.get(value.__module__)
    is_module = _is(value, ModuleType)
    return (
        str(object.__getattribute__(value, "__dict__").get("__file__") or "") if is_module else ""
    )


def _is_users_module(module: ModuleType) -> bool:
    """Return whether a module is the user's, or is a namespace package, which may hold such."""
    file = _file_of(module)
    return is_users(file) if file else "__path__" in _attributes(module)


def _users_modules() -> list[ModuleType]:
    return _users_modules_among(len(sys.modules))


@lru_cache(1)
def _users_modules_among(_count: int) -> list[ModuleType]:
    files = ((module, _file_of(module)) for module in list(sys.modules.values()))
    return [m for m, file in files if file and "-packages/" not in file and is_users(file)]


@cache  # so that the hash is that of the code as it was loaded, as nearly as can be
def _hash(path: str) -> SourceVersion | None:
    return source_versions.of_file(os.path.abspath(path))
