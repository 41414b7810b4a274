"""Convert named tuples to JSON values and back, going by their type annotations.

A class that is part of a file format has its own `to_json` and `from_json`, which are used instead.
"""

from enum import EnumType
from functools import cache
from itertools import repeat
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")

_field_types = cache(get_type_hints)


def encode(value: Any) -> Any:
    """Return a value for JSON, with named tuples as dictionaries and other tuples as lists.

    Lists and dictionaries are returned as they are, without converting what they hold.
    """
    if hasattr(value, "to_json"):
        return value.to_json()
    if hasattr(value, "_asdict"):
        return {name: encode(field) for name, field in value._asdict().items()}
    return list(map(encode, value)) if isinstance(value, tuple) else value


def decode(kind: type[T], value: Any) -> T:
    """Return a JSON value as a `kind`. A named tuple may come as an object or as an array."""
    decoded: T = _decode(kind, value)
    return decoded


def _decode(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `X | None`
        return None if value is None else _decode(arguments[0], value)
    if origin is tuple:
        kinds = repeat(arguments[0]) if arguments[-1] is ... else arguments
        return tuple(map(_decode, kinds, value))
    if hasattr(kind, "from_json"):
        return kind.from_json(value)
    if hasattr(kind, "_fields"):
        fields = value if isinstance(value, dict) else dict(zip(kind._fields, value, strict=False))
        return kind(**{k: _decode(_field_types(kind)[k], v) for k, v in fields.items()})
    return kind(value) if isinstance(kind, EnumType) else value
