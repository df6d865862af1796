"""Fetches the files that a provider's code execution made, before its container expires."""

import logging
from contextlib import closing
from urllib.parse import quote

import httpx
from werkzeug.http import parse_options_header

from flask_solidloop.content import MAX_ATTACHMENT_BYTES, MAX_FILES_BYTES, Document, Image
from flask_solidloop.decompression import pieces_of
from flask_solidloop.llm.chat import HOSTED_FILES, ProviderCall, Reply
from flask_solidloop.llm.dialect import JSON
from flask_solidloop.llm.dialects.fields import generated_file
from flask_solidloop.llm.http_connection import HttpConnection

logger = logging.getLogger("flask_solidloop")

MAX_FILES = 20
TIMEOUT = dict.fromkeys(["connect", "read", "write", "pool"], 30)


def fetch_hosted_files(
    reply: Reply, sent: httpx.Request, transport: httpx.BaseTransport | None
) -> None:
    """Add them to `reply.files`, with the credentials of the request that was `sent`.

    A file that cannot be had is named among `reply.provider_calls`. The reply stands.
    """
    room = MAX_FILES_BYTES
    for number, hosted in enumerate((reply.native or {}).pop(HOSTED_FILES, ())):
        try:
            if number >= MAX_FILES:
                raise ValueError(f"Only {MAX_FILES} files of one reply are fetched.")
            reply.files.append(_fetch(hosted, sent, transport, min(room, MAX_ATTACHMENT_BYTES)))
            room -= len(reply.files[-1].data)
        except (httpx.HTTPError, ValueError) as error:
            why = str(error) if type(error) is ValueError else type(error).__name__
            logger.warning("A file that the model made was not fetched: %s", why)
            reply.provider_calls.append(ProviderCall("file_not_fetched", hosted["path"][-2], why))


def _fetch(
    hosted: JSON, sent: httpx.Request, transport: httpx.BaseTransport | None, limit: int
) -> Image | Document:
    # The ids are the provider's text, and must not lead to another path.
    segments = [quote(str(each), safe="").replace(".", "%2E") for each in hosted["path"]]
    url = sent.url.copy_with(path="/".join([sent.url.path.rpartition("/")[0], *segments]))
    headers = {name: value for name, value in sent.headers.items() if "content-" not in name}
    request = httpx.Request("GET", url, headers=headers, extensions={"timeout": TIMEOUT})
    connection, data = (
        HttpConnection(transport) if transport else HttpConnection.to(url),
        bytearray(),
    )
    try:
        with closing(connection.send(request)) as response:
            if not response.is_success:
                raise ValueError(f"The provider answered with HTTP {response.status_code}.")
            for piece in pieces_of(response):
                data += piece
                if len(data) > limit:
                    raise ValueError(f"It is over the {limit >> 20} MiB that are left for files.")
    finally:
        connection.release()
    disposition = parse_options_header(response.headers.get("content-disposition"))[1]
    name = hosted.get("name") or disposition.get("filename")
    return generated_file(bytes(data), response.headers.get("content-type", ""), name)
