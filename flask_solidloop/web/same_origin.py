"""The CSRF check of the admin and of chats."""

from flask import request


def is_from_own_page() -> bool:
    """Whether the request came from a page of this origin.

    Browsers say so in headers that no page can forge. Unlike a token, that needs no secret key and
    does not expire in a tab that is open all day.
    """
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    # Over plain HTTP there is only the origin.
    return request.headers.get("Origin", "").partition("://")[2] == request.host
