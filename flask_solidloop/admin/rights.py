"""Holds the current operator to their rights and tenants, on routes and in queries."""

from dataclasses import dataclass
from typing import Any, cast

import sqlalchemy as sa
from flask import Blueprint, g

from flask_solidloop.admin.operator import RIGHTS, Operator
from flask_solidloop.store.models import (
    Base,
    BulkAction,
    Event,
    Loop,
    McpSession,
    Message,
    ToolCall,
)
from flask_solidloop.store.models.base import table_of

ROW_ARGUMENTS: dict[str, type[Base]] = {
    "loop_id": Loop,
    "message_id": Message,
    "call_id": ToolCall,
    "event_id": Event,
    "session_id": McpSession,
    "bulk_id": BulkAction,
}
"""The row that a route's argument names. It must be of one of the operator's tenants."""


@dataclass(frozen=True)
class Requirement:
    right: str
    all_tenants: bool


_requirements = {"static": Requirement("view", False)}


class GuardedBlueprint(Blueprint):
    """Each route gives its `right=`, and `all_tenants=True` if it is about the whole fleet."""

    def add_url_rule(self, rule: str, *args: Any, **options: Any) -> None:
        endpoint, view, *_ = args
        needed = Requirement(options.pop("right", ""), options.pop("all_tenants", False))
        if needed.right not in RIGHTS:
            raise TypeError(f"The route {rule} needs right=, one of {', '.join(RIGHTS)}.")
        _requirements[endpoint or view.__name__] = needed
        super().add_url_rule(rule, *args, **options)


def operator() -> Operator:
    return cast(Operator, g.solidloop_operator)


def refusal(endpoint: str) -> str | None:
    """Why the operator may not use this route. `None` if they may."""
    needed = _requirements[endpoint.rpartition(".")[2]]
    for right in "view", needed.right:
        if right not in operator().can:
            return f"That needs the right to {right}, which you have not been given."
    if needed.all_tenants and operator().tenants is not None:
        return "That is only for operators of all tenants."
    return None


def may(endpoint: str) -> bool:
    """For templates, which leave out a link or a button that would be refused."""
    return refusal(endpoint) is None


def visible(table: Any) -> sa.ColumnElement[bool]:
    """The rows that the operator may see, by their `tenant`, their `tenants` or their loop's."""
    if (tenants := operator().tenants) is None:
        return sa.true()
    columns = (table_of(table) if isinstance(table, type) else table).c
    if "tenant" in columns:
        return cast(sa.ColumnElement[bool], columns.tenant.in_(sorted(tenants)))
    if "tenants" in columns:
        return cast(sa.ColumnElement[bool], columns.tenants.contained_by(sorted(tenants)))
    if "loop_id" not in columns:
        return sa.false()
    owner = table_of(Loop).alias()
    return sa.exists().where(owner.c.id == columns.loop_id, visible(owner)).correlate_except(owner)
