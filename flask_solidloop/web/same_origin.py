"""Our blueprints stop forged requests by their origin, and need no CSRF token."""

from typing import Any

from flask import Blueprint, current_app, request


def exempt_from_csrf_tokens(blueprint: Blueprint) -> None:
    """Have Flask-WTF skip a blueprint that checks origins itself."""

    @blueprint.url_value_preprocessor  # On each request, since Flask-WTF may be added later.
    def exempt(name: str | None, values: dict[str, Any] | None) -> None:
        if csrf := current_app.extensions.get("csrf"):
            csrf.exempt(blueprint)


def is_from_own_page() -> bool:
    """Whether the request came from a page of this origin.

    Browsers say so in headers that no page can forge. Unlike a token, that needs no secret key and
    does not expire in a tab that is open all day.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    # Over plain HTTP there is only the origin.
    return request.headers.get("Origin", "").partition("://")[2] == request.host
