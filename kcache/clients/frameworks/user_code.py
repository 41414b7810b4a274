"""Follow a function to the code and values that it uses, without running any of it.

This finds the user's code behind a kernel or a graph, and what is plugged into a framework.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from kcache.util import packages

PLAIN = (int, float, complex, str, bytes, Enum, type(None))
MOST_VALUES = 20_000  # after so many, `reached` follows no more

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_KCACHE = __file__.rpartition("/clients/")[0] + "/"
_CALLABLES = (FunctionType, MethodType, partial, staticmethod, classmethod, property)
_HOLDERS = (dict, list, tuple, *_CALLABLES[1:])  # what they hold is used by whoever uses them
_LONG_TABLE = 200


class Reference(NamedTuple):
    """A value that some code uses."""

    name: str  # if it is a global or a module's attribute
    value: Any
    is_by_user: bool  # the user's code refers to it, not a package's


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
        kind = value if is_a(value, type) else type(value)
        if type(value) is FunctionType and _is_foreign(value.__globals__.get("__name__"), owners):
            found.append(value)
        elif _is_foreign(kind.__module__, owners):
            waiting += (x for x in vars(kind).values() if is_a(x, *_CALLABLES))
        if not (found and found[-1] is value) and kind is not value:
            waiting += filter(callable, _wrapped(value))
    return found


def is_a(value: object, *kinds: type) -> bool:
    """Like `isinstance`, but without asking a proxy for its `__class__`, which runs its code."""
    return issubclass(type(value), kinds)


def _is_foreign(module: object, owners: frozenset[str]) -> bool:
    package = str(module).partition(".")[0]
    return package not in owners and package not in sys.stdlib_module_names


def reached(roots: Iterable[object]) -> Iterator[Reference]:
    """Yield each value that `roots` lead to through the user's code and its wrappers."""
    waiting, seen = [Reference("", root, False) for root in roots], {}
    for reference in waiting:  # also visits the values that this loop appends
        yield reference
        name, value, is_by_user = reference
        if id(value) in seen or is_a(value, *PLAIN) or len(waiting) > MOST_VALUES:
            continue
        seen[id(value)] = value
        found: list[tuple[str, Any]] = []
        if type(value) is FunctionType and _is_followed(value.__globals__.get("__file__")):
            inner = [*(value.__defaults__ or ()), value.__kwdefaults__, *_wrapped(value)]
            found = [*_named_by(value.__code__, value.__globals__), *(("", x) for x in inner)]
        elif type(value) is CodeType and not name:
            module = module_at(value.co_filename)
            found = _named_by(value, vars(module)) if module else []
        elif not is_a(value, ModuleType):
            found = [("", each) for each in _contents(value)]
        is_by_user = is_users_value(value) or (is_by_user and type(value) in _HOLDERS)
        waiting += (Reference(*each, is_by_user) for each in found)


def is_users_value(value: Any) -> bool:
    """Return whether the user has written this function, module or class, or the value's class."""
    if type(value) is FunctionType:
        return _is_followed(value.__globals__.get("__file__"))
    if is_a(value, ModuleType):
        return _is_users_module(value)
    kind = value if is_a(value, type) else type(value)
    module = sys.modules.get(kind.__module__)
    return bool(module and (kind.__module__ == "__main__" or _is_users_module(module)))


def module_at(file: str) -> ModuleType | None:
    """Return the user's module that was imported from `file`, if any."""
    return next((each for each in users_modules() if file_of(each) == file), None)


def _is_followed(file: object) -> bool:
    """Return whether a module with this `__file__` is the user's. A notebook has no file."""
    return not isinstance(file, str) or is_users(file)


def _named_by(code: CodeType, scope: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the code objects in `code`, and the globals and module attributes that they name."""
    codes = [code]
    for each in codes:  # also visits the code objects that this loop appends
        codes += (inner for inner in each.co_consts if is_a(inner, CodeType))
    names = dict.fromkeys(name for each in codes for name in each.co_names)
    found, scopes = [(each.co_name, each) for each in codes], [scope]
    for namespace in scopes:  # also visits the modules that this loop appends
        for name in (name for name in names if name in namespace):
            found.append((name, value := namespace[name]))
            is_module = is_a(value, ModuleType) and _is_users_module(value)
            if is_module and not any(vars(value) is each for each in scopes):
                scopes.append(vars(value))
    return found


def _contents(value: Any) -> list[Any]:
    """Return what a container, or the user's class or object, holds; else what `value` wraps."""
    if type(value) in (dict, list, tuple):
        items = [x for item in list(value.items()) for x in item] if type(value) is dict else value
        # A long table is mostly PyTorch's, and grows as more of its modules are imported.
        is_long = len(items) > _LONG_TABLE
        return [x for x in items[:MOST_VALUES] if not (is_long and package_of(x) == "torch")]
    kind = value if is_a(value, type) else type(value)
    if is_users_value(value):
        held = (x for name, x in attributes(value).items() if not name.startswith("_abc"))
        return [*held, *(kind.__bases__ if kind is value else [kind])]
    return [] if kind is value else _wrapped(value)


def package_of(value: Any) -> str:
    """Return the top-level package that defines a module, function or class, or a value's class."""
    if is_a(value, ModuleType):
        return str(attributes(value).get("__name__")).partition(".")[0]
    named = value if is_a(value, type, FunctionType, BuiltinFunctionType) else type(value)
    return str(named.__module__ or "torch").partition(".")[0]  # some of its built-ins name none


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
    inner = attributes(value).values()
    # A tuner holds a `JITFunction` as `fn`, which holds the function.
    return [x for x in inner if is_a(x, *_CALLABLES) or "fn" in attributes(x)]


def _in_cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable is not set yet
            continue


def attributes(value: Any) -> dict[str, Any]:
    """Return `vars(value)`, or {}, without running the hooks of a lazy module or a proxy."""
    try:
        return dict(
            vars(value) if is_a(value, type) else object.__getattribute__(value, "__dict__")
        )
    except (AttributeError, TypeError):
        return {}


def file_of(value: Any) -> str:
    """Return the file that defines a module, class, function or code object, or else ""."""
    if is_a(value, CodeType):
        return str(value.co_filename)
    if is_a(value, type):
        value = sys.modules.get(value.__module__)
    is_module = is_a(value, ModuleType)
    return (
        str(object.__getattribute__(value, "__dict__").get("__file__") or "") if is_module else ""
    )


def _is_users_module(module: ModuleType) -> bool:
    """Return whether a module is the user's, or is a namespace package, which may hold such."""
    file = file_of(module)
    return is_users(file) if file else "__path__" in attributes(module)


def users_modules() -> list[ModuleType]:
    return _users_modules_among(len(sys.modules))


@lru_cache(1)
def _users_modules_among(_count: int) -> list[ModuleType]:
    files = ((module, file_of(module)) for module in list(sys.modules.values()))
    return [m for m, file in files if file and "-packages/" not in file and is_users(file)]
