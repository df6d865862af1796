"""An ordered stack of functions around a model turn or a tool call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Generic, TypeAlias, TypeVar

from flask_solidloop.errors import ConfigurationError, did_you_mean

T = TypeVar("T")
Next: TypeAlias = Callable[[T], None]
Middleware: TypeAlias = Callable[[T, Next[T]], object]
Layer = TypeVar("Layer", bound=Callable[[Any, Any], object])


class Stack(Generic[T]):
    """The middleware around a turn or a tool call. Iterating gives the names, outermost first.

    Its methods take a layer's name, which is its function's name, or the function itself.
    """

    def __init__(self, outer: Iterable[str], inner: Iterable[str]) -> None:
        # A built-in layer is only a name here. Each step supplies its function: see `bind`.
        self._layers: tuple[str | Middleware[T], ...] = (*outer, *inner)
        self._inner = frozenset(inner)
        self._holding_text: tuple[Middleware[T], ...] = ()

    def __iter__(self) -> Iterator[str]:
        return map(_name, self._layers)

    def __repr__(self) -> str:
        return f"<Stack {', '.join(self)}>"

    def use(self, layer: Layer, *, live_text: bool = False) -> Layer:
        """Add `layer` just outside `event_logging`. It works as a decorator too.

        Viewers get a reply's text once the layers have passed it. With `live_text=True` this layer
        does not hold it back.
        """
        inner = (index for index, name in enumerate(self) if name in self._inner)
        return self._put(layer, next(inner, len(self._layers)), live_text)

    def insert_before(
        self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False
    ) -> Layer:
        """Add `layer` just outside the layer `name`. For `live_text`, see `use`."""
        return self._put(layer, self._index(name), live_text)

    def insert_after(
        self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False
    ) -> Layer:
        """Add `layer` just inside the layer `name`. For `live_text`, see `use`."""
        return self._put(layer, self._index(name) + 1, live_text)

    def replace(self, name: str | Middleware[T], layer: Layer, *, live_text: bool = False) -> Layer:
        """Put `layer` in the place of the layer `name`. For `live_text`, see `use`."""
        index = self._index(name)
        was_inner = _name(self._layers[index]) in self._inner
        self._put(layer, index, live_text, in_place_of=1)
        if was_inner:
            self._inner |= {_name(layer)}
        return layer

    def delete(self, name: str | Middleware[T]) -> None:
        """Remove the layer `name`."""
        index = self._index(name)
        self._layers = self._layers[:index] + self._layers[index + 1 :]

    def _put(self, layer: Layer, index: int, live_text: bool, in_place_of: int = 0) -> Layer:
        if not callable(layer) or iscoroutinefunction(layer):
            raise ConfigurationError(
                f"A middleware is a plain function, def layer(turn, call_next), not {layer!r}."
            )
        self._layers = (*self._layers[:index], layer, *self._layers[index + in_place_of :])
        if not live_text:
            self._holding_text += (layer,)
        return layer

    def _index(self, name: str | Middleware[T]) -> int:
        for index, layer in enumerate(self._layers):
            if name in (layer, _name(layer)):
                return index
        wanted = _name(name)
        raise ConfigurationError(f"The stack has no layer {wanted!r}. {did_you_mean(wanted, self)}")


def has_host_layers(stack: Stack[T]) -> bool:
    return any(map(callable, stack._layers))


def holds_text(stack: Stack[T]) -> bool:
    """Whether a layer of the host's must pass a reply before viewers get its text."""
    return any(layer in stack._layers for layer in stack._holding_text)


def bind(stack: Stack[T], built_in: object) -> list[Middleware[T]]:
    """The stack's functions, with each built-in name looked up as a method of `built_in`."""
    return [getattr(built_in, each) if isinstance(each, str) else each for each in stack._layers]


def call_layers(layers: Sequence[Middleware[T]], subject: T) -> None:
    """Call the first layer, with a `call_next` that calls the rest."""
    if layers:
        layers[0](subject, partial(call_layers, layers[1:]))


def _name(layer: object) -> str:
    if isinstance(layer, str):
        return layer
    function = layer.func if isinstance(layer, partial) else layer
    return getattr(function, "__name__", type(function).__name__)
