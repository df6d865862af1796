"""Importing a module here adds its routes to the blueprint."""

from flask_solidloop.admin.views import (
    approvals,
    bulk,
    connections,
    details,
    inspector,
    limits,
    lists,
    loop_actions,
    loop_page,
    overview,
    rewind,
    spend,
)

__all__ = [
    "approvals",
    "bulk",
    "connections",
    "details",
    "inspector",
    "limits",
    "lists",
    "loop_actions",
    "loop_page",
    "overview",
    "rewind",
    "spend",
]
