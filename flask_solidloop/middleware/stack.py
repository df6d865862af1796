"""An ordered stack of functions around a model turn or a tool call."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial, reduce
from inspect import iscoroutinefunction
from typing import Any, Generic, Self, TypeAlias, TypeVar

from flask_solidloop.errors import ConfigurationError, did_you_mean

T = TypeVar("T")
Next: TypeAlias = Callable[[T], None]
Middleware: TypeAlias = Callable[[T, Next[T]], object]
Layer = TypeVar("Layer", bound=Callable[[Any, Any], object])


class Stack(Generic[T]):
    """The outermost layer first. A layer goes by its function's name, or by the function."""

    def __init__(self, outer: Iterable[Middleware[T]], inner: Iterable[Middleware[T]]) -> None:
        inner = tuple(inner)
        self._layers = (*outer, *inner)
        self._inner = frozenset(map(_name, inner))
        self._is_built_in = True
        self._vetting: tuple[Middleware[T], ...] = ()
        """The host's layers that must pass a reply before viewers get its text."""

    def __iter__(self) -> Iterator[str]:
        return map(_name, self._layers)

    def __repr__(self) -> str:
        return f"<Stack {', '.join(self)}>"

    def use(self, layer: Layer, *, live_text: bool = False) -> Layer:
        """Adds a layer just outside `event_logging`. It works as a decorator too.

        Viewers get a reply's text once the layers have passed it. With `live_text=True` this
        layer does not hold it back.
        """
        inner = (index for index, name in enumerate(self) if name in self._inner)
        return self._put(layer, next(inner, len(self._layers)), live_text)

    def insert_before(
        self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False
    ) -> Layer:
        return self._put(layer, self._index(name), live_text)

    def insert_after(
        self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False
    ) -> Layer:
        return self._put(layer, self._index(name) + 1, live_text)

    def replace(self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False) -> Layer:
        index = self._index(name)
        was_inner = _name(self._layers[index]) in self._inner
        self._put(layer, index, live_text, in_place_of=1)
        if was_inner:
            self._inner |= {_name(layer)}
        return layer

    def delete(self, name: str | Middleware[T]) -> None:
        index = self._index(name)
        self._layers = self._layers[:index] + self._layers[index + 1 :]

    @property
    def _holds_text(self) -> bool:
        return any(layer in self._layers for layer in self._vetting)

    def _copy(self) -> Self:
        return copy(self)

    def _run(self, subject: T) -> None:
        innermost: Next[T] = _nothing
        reduce(_around, reversed(self._layers), innermost)(subject)

    def _put(self, layer: Layer, index: int, live_text: bool, in_place_of: int = 0) -> Layer:
        if not callable(layer) or iscoroutinefunction(layer):
            raise ConfigurationError(
                f"A middleware is a plain function, def layer(turn, call_next), not {layer!r}."
            )
        self._layers = (*self._layers[:index], layer, *self._layers[index + in_place_of :])
        self._is_built_in = False
        if not live_text:
            self._vetting += (layer,)
        return layer

    def _index(self, name: str | Middleware[T]) -> int:
        for index, layer in enumerate(self._layers):
            if name in (layer, _name(layer)):
                return index
        wanted = name if isinstance(name, str) else _name(name)
        raise ConfigurationError(f"The stack has no layer {wanted!r}. {did_you_mean(wanted, self)}")


def _name(layer: object) -> str:
    function = layer.func if isinstance(layer, partial) else layer
    return getattr(function, "__name__", type(function).__name__)


def _around(call_next: Next[T], layer: Middleware[T]) -> Next[T]:
    def run(subject: T) -> None:
        layer(subject, call_next)

    return run


def _nothing(subject: object) -> None:
    pass
