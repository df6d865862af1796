"""Declares a typed default that a subclass may replace with a value or with a property.

No one annotation allows both in both type checkers. mypy does if the base class has a property,
and pyright if it has a union with a descriptor, so each is shown its own form.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

__all__ = ["overridable"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Computed(Protocol[T_co]):
    """A property, or a cached one."""

    def __get__(self, instance: Any, owner: Any = None, /) -> T_co: ...


MYPY = False  # mypy takes this name to be true.
if MYPY:
    from builtins import property as overridable
else:

    def overridable(default: Callable[[Any], T]) -> T | Computed[T]:
        """Replace the decorated method with its result, as a plain class attribute."""
        return default(None)
