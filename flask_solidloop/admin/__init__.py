"""The admin: pages to watch, steer and debug loops. Its buttons call the public API."""

from flask import Flask

from flask_solidloop.admin import views
from flask_solidloop.admin.access import GUARD_KEY, AccessGuard, AdminAuth
from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.operator import Operator

__all__ = ["AccessGuard", "AdminAuth", "Operator", "mount", "views"]


def mount(app: Flask, prefix: str, guard: AccessGuard) -> None:
    app.extensions[GUARD_KEY] = guard
    app.register_blueprint(pages, url_prefix=prefix)
