"""Identify a tuner's `do_bench`, which decides the winner and is not in Triton's key."""

from functools import partial
from types import CodeType, FunctionType
from typing import Any

from kcache.clients.frameworks import user_code
from kcache.clients.frameworks.user_code import PLAIN, is_a
from kcache.inputs import source_versions
from kcache.model.request import hashed


def identity(do_bench: object) -> str | None:
    """Return a hash of an installed package's function, and of the plain values that it holds.

    Return None for anything else, such as the user's own function, which may read any state.
    """
    parts = [_described(value) for _, value, _ in user_code.reached([do_bench])]
    return None if None in parts else hashed(repr(parts))


def _described(value: Any) -> object:
    if is_a(value, *PLAIN):
        return repr(value)
    if type(value) is partial:  # whose function and arguments follow
        return len(value.args), *value.keywords
    if type(value) is not FunctionType or user_code.is_users_value(value):
        return None
    module, file = value.__globals__["__name__"], value.__globals__["__file__"]
    release, text = source_versions.of_module(module, file), source_versions.of_file(file)
    defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if not (release and text and all(is_a(each, *PLAIN) for each in defaults)):
        return None
    return release[0].version, text.version, _loaded(value.__code__), defaults


def _loaded(code: object) -> object:
    """Describe code as it was imported, since its file may have been replaced after that."""
    if not isinstance(code, CodeType):
        return repr(code)
    return code.co_firstlineno, code.co_code, code.co_names, list(map(_loaded, code.co_consts))
