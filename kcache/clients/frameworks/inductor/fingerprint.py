"""Hash the code that is plugged into Inductor, if an allow-list shows all that it can read."""

import dis
import sys
from collections.abc import Iterable
from types import CodeType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from kcache.clients.frameworks import user_code
from kcache.clients.frameworks.user_code import PLAIN, is_a, is_users_value, package_of
from kcache.inputs import source_versions
from kcache.model.request import hashed

# The packages whose functions read no file, variable or clock on a pass's behalf.
_PURE = (
    *("torch", "sympy", "builtins", "operator", "_operator", "math", "itertools", "functools"),
    *("collections", "contextlib", "copy", "dataclasses", "enum", "typing", "abc", "re", "logging"),
)
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "globals", "vars", "__import__"}
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType, property, staticmethod, classmethod)
_MOST_COUNTED = 100  # items of a table; a longer one may be PyTorch's, which grows
_SHOWN_WHOLE = ("dtype", "device", "OpOverload", "OpOverloadPacket", "Pattern", "Logger")


def of(roots: Iterable[object]) -> str | None:
    """Return a hash of the code that `roots` reach, and of the values that it reads.

    A package's code counts by its version and its object's plain attributes. Return None if the
    user's code reads anything that the hash can't cover, such as a file, a variable or a tensor.
    """
    references = list(user_code.reached(roots))
    used = [value for _, value, is_by_user in references if is_by_user]
    # Only those of a module's attributes are followed that the code names.
    has_getattr = any(is_a(each, CodeType) and "getattr" in each.co_names for each in used)
    if has_getattr and any(is_a(each, ModuleType) and is_users_value(each) for each in used):
        return None
    if len(references) >= user_code.MOST_VALUES or not all(map(_is_covered, used)):
        return None
    return hashed(repr([(name, _shown(value)) for name, value, _ in references]))


def _is_covered(value: Any) -> bool:
    """Return whether `_shown`, and the values that this one leads to, say all that it can do."""
    if is_a(value, CodeType):
        imports = (x.argval for x in dis.get_instructions(value) if x.opname == "IMPORT_NAME")
        is_pure = all(name.partition(".")[0] in _PURE for name in imports)
        return is_pure and not _IMPURE_BUILTINS.intersection(value.co_names)
    if type(value) in (set, frozenset):
        return all(is_a(x, *PLAIN) or type(x).__name__ in _SHOWN_WHOLE for x in value)
    if is_a(value, *PLAIN, *_DESCRIPTORS) or type(value) in (dict, list, tuple):
        return True
    if is_users_value(value):
        holds_more = is_a(value, dict, list, tuple, set, sys.modules["torch"].Tensor)
        return not (holds_more or getattr(type(value), "__slots__", None))
    is_code = is_a(value, ModuleType) or callable(value) or type(value).__name__ in _SHOWN_WHOLE
    return is_code and package_of(value) in _PURE


def _shown(value: Any) -> object:
    """Describe a value in words that are the same in every process, so without addresses."""
    if is_a(value, CodeType):
        return value.co_code, value.co_names, list(map(_shown, value.co_consts))
    if is_a(value, *PLAIN) or type(value).__name__ in _SHOWN_WHOLE:
        return repr(value)
    if type(value) in (tuple, frozenset, set):
        items = [repr(_shown(each)) for each in value]
        return items if type(value) is tuple else sorted(items)
    if type(value) in (dict, list):  # whose items follow
        return type(value).__name__, min(len(value), _MOST_COUNTED)
    package = package_of(value)
    release = source_versions.of_module(package, user_code.file_of(sys.modules.get(package)))
    held = user_code.attributes(value)
    name = getattr(value if callable(value) else type(value), "__qualname__", type(value).__name__)
    is_plugin = package not in _PURE and not is_a(value, ModuleType, type)
    plain = {k: repr(v) for k, v in held.items() if is_plugin and is_a(v, *PLAIN)}
    return package, name, held.get("__name__"), [each.version for each in release], plain
