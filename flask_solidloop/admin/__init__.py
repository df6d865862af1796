"""The admin: pages to watch, steer and debug loops. Its buttons call the public API."""

from flask import Flask

from flask_solidloop.admin import views
from flask_solidloop.admin.access import DOOR, AccessGuard, AdminAuth
from flask_solidloop.admin.blueprint import pages

__all__ = ["AccessGuard", "AdminAuth", "mount", "views"]


def mount(app: Flask, prefix: str, door: AccessGuard) -> None:
    app.extensions[DOOR] = door
    app.register_blueprint(pages, url_prefix=prefix)
