"""Reads a request's JSON body, up to a limit."""

from codecs import BOM_UTF8
from contextlib import suppress

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge, UnsupportedMediaType


def read_json_body(request: Request, limit: int) -> bytes:
    """The bytes, unparsed. The app's `MAX_CONTENT_LENGTH` counts if it is lower than `limit`."""
    if not request.is_json:
        raise UnsupportedMediaType("Send JSON, with Content-Type: application/json.")
    limit = min(request.max_content_length or limit, limit)
    # One more, since Werkzeug cuts a chunked body off at the limit without a word.
    request.max_content_length = limit + 1
    with suppress(RequestEntityTooLarge):
        if len(body := request.get_data()) <= limit:
            return body.removeprefix(BOM_UTF8)
    size = f"{limit:,} bytes" if limit % 2**20 else f"{limit >> 20} MiB"
    raise RequestEntityTooLarge(f"The body is over the limit of {size}. Send less.")
