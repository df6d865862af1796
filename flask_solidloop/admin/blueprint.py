"""The admin's blueprint, with the access check, security headers and error pages of every view."""

from typing import Any

import sqlalchemy as sa
from flask import abort, current_app, g, request
from flask.typing import ResponseReturnValue
from sqlalchemy.orm.exc import ObjectDeletedError
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Response

from flask_solidloop.admin import rights
from flask_solidloop.admin.access import GUARD_KEY, AccessGuard
from flask_solidloop.admin.operator import Operator
from flask_solidloop.admin.rendering import db, gone, htmx, problem, render
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import ConfigurationError, SolidLoopError
from flask_solidloop.store.models.base import table_of
from flask_solidloop.web.same_origin import is_from_own_page

ID = f"int(max={2**63 - 1})"

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "SolidLoop-Admin": "1",  # By this the page's script tells our answers from a login form.
}

pages = rights.GuardedBlueprint("solidloop", __name__, static_folder="static")


@pages.url_value_preprocessor
def exempt_from_csrf(endpoint: str | None, values: dict[str, Any] | None) -> None:
    """Exempt us on each request, since Flask-WTF may be added later. `admit` checks the origin."""
    if csrf := current_app.extensions.get("csrf"):
        csrf.exempt(pages)


@pages.before_request
def admit() -> ResponseReturnValue | None:
    guard: AccessGuard = current_app.extensions[GUARD_KEY]
    visitor = guard.visitor()
    if isinstance(visitor, Operator) and "view" not in visitor.can:
        visitor = None
    if not isinstance(visitor, Operator):
        if htmx:  # The whole page has to go to the host's login, not a part of it.
            return "", 403, {"HX-Refresh": "true"}
        return visitor or (render("refused.html", is_set_up=guard.auth is not None), 403)
    g.solidloop_operator = visitor
    if why := rights.refusal(str(request.endpoint)):
        abort(403, why)
    if request.method not in ("GET", "HEAD") and not is_from_own_page():
        advice = "If it did, have your proxy pass the Host header on."
        abort(403, f"That request did not come from the admin's own pages. {advice}")
    if request.endpoint != "solidloop.static":
        runtime = current_runtime()
        if request.method == "POST":  # From an older snapshot, a busy loop could not be changed.
            runtime.db.session.commit()
            runtime.db.session.connection(execution_options={"isolation_level": "READ COMMITTED"})
        runtime.require_schema(runtime.db.session.connection())
        _require_own_tenant(request.view_args or {})
    return None


def _require_own_tenant(arguments: dict[str, Any]) -> None:
    """Answer for another tenant's row as for one that does not exist."""
    if rights.operator().tenants is None:
        return
    for name, row_id in arguments.items():
        if name.endswith("_id"):
            table = table_of(model := rights.ROW_ARGUMENTS[name])
            if not db().scalar(
                sa.select(table.c.id).filter_by(id=row_id).where(rights.visible(table))
            ):
                gone(model, row_id)


@pages.after_request
def add_security_headers(response: Response) -> Response:
    if "solidloop_operator" in g or response.status_code == 403:  # The host's pages are its own.
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
    return response


# By code, or else the host's handlers for these codes would come first.
@pages.errorhandler(400)
@pages.errorhandler(404)
@pages.errorhandler(413)
@pages.errorhandler(403)
def show_http_error(error: HTTPException) -> ResponseReturnValue:
    if "solidloop_operator" not in g:
        return error
    return problem(error.description or error.name, error.code or 400)


@pages.errorhandler(sa.exc.NoResultFound)
@pages.errorhandler(ObjectDeletedError)
def show_deleted(error: Exception) -> ResponseReturnValue:
    """A row that one query of the request found was gone by a later one."""
    if "solidloop_operator" not in g:
        raise error
    current_runtime().db.session.rollback()
    return problem("It has just been pruned or deleted.", 404)


@pages.errorhandler(SolidLoopError)
def show_error(error: SolidLoopError) -> ResponseReturnValue:
    current_runtime().db.session.rollback()
    if "solidloop_operator" not in g:  # `admin_auth` raised it, and the visitor may be anybody.
        raise error
    return problem(str(error), 503 if isinstance(error, ConfigurationError) else 409)
