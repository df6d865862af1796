"""The admin: pages to watch, steer and debug loops. Its buttons call the public API."""

from flask import Flask

from flask_solidloop.admin import views
from flask_solidloop.admin.access import DOOR, AdminAuth, Door
from flask_solidloop.admin.blueprint import pages

__all__ = ["AdminAuth", "Door", "mount", "views"]


def mount(app: Flask, prefix: str, door: Door) -> None:
    app.extensions[DOOR] = door
    app.register_blueprint(pages, url_prefix=prefix)
