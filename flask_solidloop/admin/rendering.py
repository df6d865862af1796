"""What the admin's views share: the session, the visitor, and each kind of response."""

from typing import Any, TypeVar, cast

import flask_htmx
import sqlalchemy as sa
from flask import Response, abort, redirect, request, url_for
from flask.typing import ResponseReturnValue
from jinja2 import Environment, PackageLoader, StrictUndefined
from sqlalchemy.orm import Session

from flask_solidloop.admin import formats, rights
from flask_solidloop.admin.json_text import looks_like_json
from flask_solidloop.content import storable
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.state.business_keys import DONE_EARLIER
from flask_solidloop.mcp.protocol import MODERN_VERSION
from flask_solidloop.mcp.question_form import fields_of
from flask_solidloop.store import subjects
from flask_solidloop.store.models import Base, Loop
from flask_solidloop.store.queries import actions
from flask_solidloop.web.markdown import markdown

Model = TypeVar("Model", bound=Base)

LONGEST_RECORD = 200
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""The types that a page shows. Any other, SVG above all, could carry a script."""

# Not bound to the app, which may have its own.
htmx = flask_htmx.HTMX()

# Our own, so that the host's templates, filters and context processors play no part.
_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(formats.FILTERS, markdown=markdown)
_templates.tests.update(
    json=looks_like_json, picture=PICTURES.__contains__, sessionless=MODERN_VERSION.__eq__
)
_templates.globals.update(
    url_for=url_for, request=request, operator=rights.operator, may=rights.may
)
_templates.globals.update(
    question_fields=fields_of, TEXT_SUBJECT=subjects.TEXT, DONE_EARLIER=DONE_EARLIER
)


def db() -> Session:
    return current_runtime().db.session()


def visitor() -> str:
    return str(rights.operator().name)


def found(model: type[Model], row_id: int) -> Model:
    return db().get(model, row_id) or gone(model, row_id)


def gone(model: type[Base], row_id: int) -> Any:
    abort(404, f"There is no {model.__name__} {row_id}. It may have been pruned or deleted.")


def render(template: str, **values: Any) -> str:
    """Render a template. Invalid Unicode, as an MCP server may send, is replaced."""
    return storable(_templates.get_template(template).render(values))


def problem(text: str, status: int) -> ResponseReturnValue:
    """Respond with an error. After an action it shows over the page, which keeps what was typed."""
    text = formats.without_python(text)
    if htmx:
        return Response(text, status, mimetype="text/plain")
    return render("problem.html", text=text, status=status), status


def record(loop_id: int, what: str) -> None:
    """Put on the loop's timeline that the operator did this. Call it once the action has worked."""
    if not db().scalar(
        sa.select(Loop.id).filter_by(id=loop_id).with_for_update(read=True, key_share=True)
    ):
        gone(Loop, loop_id)
    actions.record(db().connection(), loop_id, visitor(), storable(what[:LONGEST_RECORD]))


def done(location: str, *, leave: bool = False) -> ResponseReturnValue:
    """Commit an action. The page refreshes its live parts, or with `leave` goes to `location`."""
    db().commit()
    if not htmx:
        return redirect(location, 303)
    how = {"redirect": location} if leave else {"trigger": "changed"}
    return cast(Response, flask_htmx.make_response("", 204, **how))


def download(body: str | bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(body, mimetype="application/octet-stream", headers=headers)
