"""A small shop whose support desk is an agent. Run it with `python -m demo_app`."""

from pathlib import Path
from typing import Any

from flask import Flask, Request

from demo_app import agents, shop
from demo_app.extensions import csrf, db, migrate, solidloop
from demo_app.orders import orders
from flask_solidloop import bearer_token

__all__ = ["agents", "create_app"]


def create_app(**config: Any) -> Flask:
    app = Flask(__name__)
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    app.config["SESSION_COOKIE_SAMESITE"] = "Lax"
    app.config["WTF_CSRF_TIME_LIMIT"] = None  # A form is good for as long as its session.
    app.config.from_prefixed_env()
    app.config.update(config)

    db.init_app(app)
    migrate.init_app(app, db, directory=str(Path(app.root_path, "migrations")))
    csrf.init_app(app)
    solidloop.init_app(app)

    app.register_blueprint(shop.pages)
    app.register_blueprint(shop.chats, url_prefix="/support")
    staff_only = bearer_token(app.config["MCP_TOKEN"])
    app.register_blueprint(orders.blueprint(auth=staff_only), url_prefix="/mcp/orders")
    return app


@solidloop.admin_auth
def staff_member(request: Request) -> str | None:
    """Whoever sits at this machine is staff. A real shop asks its own login system."""
    return "staff@example.com" if request.remote_addr == "127.0.0.1" else None
