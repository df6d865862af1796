"""Streams one answer in the AI SDK's protocol, from its start or from what the client has."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing

from flask import Response, request

from flask_solidloop import exact_json
from flask_solidloop.engine.streaming.follow import follow
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.web import sse, wsgi_server
from flask_solidloop.web.chat.chunks import ClientCopy
from flask_solidloop.web.chat.transcript import Page, Transcript
from flask_solidloop.web.viewer_limits import ViewerLimits

LONGEST_RESPONSE = 600.0
"""Then the client asks again, so that its access is checked again."""
FAILED = "The assistant could not answer. Try again."


def respond(transcript: Transcript, page: Page, posted: Json | None = None) -> Response:
    """`posted` is the client's copy of the answer, if it goes on from that."""
    answer_id = page.exchanges[-1].answer_id
    if posted and any(each.answer_id == posted.get("id") for each in page.exchanges):
        answer_id, copy = posted["id"], ClientCopy(posted["parts"])
    else:
        copy = ClientCopy([])
    limits = ViewerLimits.of(transcript.runtime, request.environ)
    body = _body(transcript, page, answer_id, copy, limits)
    response = sse.event_stream(body)
    response.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return response


def _body(
    transcript: Transcript, page: Page, answer_id: str, copy: ClientCopy, limits: ViewerLimits
) -> Generator[str, None, None]:
    yield _events([{"type": "start", "messageId": answer_id}])
    viewer, revision = transcript.viewer(page), None
    deadline, keep_alive = time.monotonic() + LONGEST_RESPONSE, wsgi_server.keep_alive()
    with limits.open_stream() as has_slot, closing(follow(transcript.runtime, viewer)) as reads:
        for updates in reads:
            reports = transcript.note(updates)
            if viewer.cursor.revision != revision:
                revision, read = viewer.cursor.revision, transcript.read(2)
                page = read or page
                if read is None:
                    break
            exchange = next((each for each in page.exchanges if each.answer_id == answer_id), None)
            if exchange is None:  # It was edited or rewound elsewhere.
                break
            progress = [{"type": "data-progress", "data": r, "transient": True} for r in reports]
            yield _events([*copy.update(transcript.steps_of(page, exchange)), *progress])
            keep_alive()
            # This client does not ask again by itself, so a server without threads to spare for
            # any stream serves it all the same, for as long as there is work to show.
            is_waiting = page.standing.status is LoopStatus.WAITING
            may_stay = has_slot or not (limits.has_streams or is_waiting)
            is_over = exchange is not page.exchanges[-1] and exchange is not page.open_exchange
            if is_over or not may_stay or time.monotonic() > deadline:
                break
    ending = [{"type": "finish", "messageMetadata": page.state}]
    if page.standing.status is LoopStatus.FAILED:
        ending.append({"type": "error", "errorText": FAILED})
    yield _events(ending) + "data: [DONE]\n\n"


def _events(chunks: Iterable[Json]) -> str:
    """Never empty: only a write shows that the client has gone."""
    return "".join(f"data: {exact_json.dumps(chunk)}\n\n" for chunk in chunks) or ":\n\n"
