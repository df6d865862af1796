"""Finds the host's rows that would be deleted with one of its rows."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import InstanceState, Mapper, Session

_KEYS_PER_QUERY = 1000


def deleted_with(session: Session, row: object) -> list[object]:
    """By a relationship's `delete` cascade or a foreign key's `ON DELETE CASCADE`, at any depth."""
    found: dict[int, object] = {}
    level = [row]
    while level:
        by_mapper: defaultdict[Mapper[Any], list[InstanceState[Any]]] = defaultdict(list)
        for state in map(sa.orm.attributes.instance_state, level):
            by_mapper[state.mapper].append(state)
        below = (each for item in by_mapper.items() for each in _one_level_below(session, *item))
        level = [found.setdefault(id(each), each) for each in below if id(each) not in found]
    return list(found.values())


def _one_level_below(
    session: Session, mapper: Mapper[Any], states: list[InstanceState[Any]]
) -> Iterator[object]:
    for state in states:
        if state.persistent:
            yield from (each for each, *_ in mapper.cascade_iterator("delete", state))
    for other in mapper.registry.mappers:
        for key in getattr(other.local_table, "foreign_key_constraints", ()):
            if (key.ondelete or "").upper() == "CASCADE" and key.referred_table in mapper.tables:
                names = [mapper.get_property_by_column(each.column).key for each in key.elements]
                values = [tuple(state.attrs[name].value for name in names) for state in states]
                for start in range(0, len(values), _KEYS_PER_QUERY):
                    refers = sa.tuple_(*key.columns).in_(values[start : start + _KEYS_PER_QUERY])
                    yield from session.scalars(sa.select(other).where(refers)).unique()
