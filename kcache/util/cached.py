"""A property that is computed on first use."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


class _Cached(Generic[T]):
    """`functools.cached_property` without its lock, which a fork can inherit while it is held.

    Two threads may both compute the value. Both then get the value that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


if TYPE_CHECKING:  # mypy knows how a subclass may override this descriptor
    from functools import cached_property

    cached = cached_property
else:
    cached = _Cached
