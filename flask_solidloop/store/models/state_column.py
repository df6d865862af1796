"""The type of `Loop.state`."""

from typing import Any, NoReturn

import sqlalchemy as sa

from flask_solidloop.store.models.base import JSONB


class State(dict[str, Any]):
    """A change in place would never be saved, so it is refused."""

    def _refuse(self, *args: Any, **values: Any) -> NoReturn:
        raise TypeError("loop.state cannot be changed in place. Call loop.update_state(key=value).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy is the caller's to change.


class StateColumn(sa.TypeDecorator[dict[str, Any]]):
    impl = JSONB
    cache_ok = True

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return State(value) if isinstance(value, dict) else value

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return JSONB.coerce_compared_value(op, value)  # For `Loop.state["key"]` in a query.
