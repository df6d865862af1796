"""Importing a module here adds its routes to the blueprint."""

from flask_solidloop.admin.views import (
    approvals,
    controls,
    details,
    inspector,
    lists,
    loop,
    overview,
)

__all__ = ["approvals", "controls", "details", "inspector", "lists", "loop", "overview"]
