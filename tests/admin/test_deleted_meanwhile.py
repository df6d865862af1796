"""A loop is deleted before each statement of a request in turn."""

from contextlib import contextmanager, suppress
from itertools import count

import pytest
import sqlalchemy as sa

from flask_solidloop import Image
from flask_solidloop.testing import call, script

PAGES = [
    *["/", "/loops", "/approvals", "/calls", "/messages", "/events", "/servers"],
    *["/loops/{loop}", "/loops/{loop}/changes", "/loops/{loop}/stream"],
    *["/messages/{message}", "/messages/{message}/text", "/messages/{message}/attachments/0"],
    *["/calls/{call}", "/calls/{call}/arguments", "/servers/{server}"],
    *["/events/{event}", "/events/{event}/request", "/events/{event}/response"],
]
ACTIONS = [
    *(f"/loops/{{loop}}/{verb}" for verb in ("stop", "resume", "messages")),
    *["/messages/{message}/fork", "/messages/{message}/cancel"],
    *["/calls/{call}/approve", "/calls/{call}/reject"],
    *["/servers/{server}/tools", "/servers/{server}/offers"],
]


@contextmanager
def deleting_before(site, number):
    """Yields a list, which stays empty if fewer statements ran. A locked loop is not deleted."""
    statements, reached = count(), []

    def delete(*_):
        if next(statements) == number:
            reached.append(number)
            with suppress(sa.exc.OperationalError):
                site.sql("SET LOCAL lock_timeout = 1; DELETE FROM solid_loop.loops")

    sa.event.listen(site.runtime.engine, "before_cursor_execute", delete)
    yield reached
    sa.event.remove(site.runtime.engine, "before_cursor_execute", delete)


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES + ACTIONS)
def test_no_request_ends_in_a_server_error(site, admin, path):
    site.tools.tool(lambda amount=1: "Paid.", name="refund", requires_approval=True)
    agent, form = site.agent(), {"content": "Hi", "name": "refund", "arguments": '{"amount": 2}'}
    for number in count():
        script(agent, call("refund"))
        loop = site.run(agent, ["Look.", Image(b"picture" * 50, "image/png")])
        rows = {"message": loop.messages, "call": loop.tool_calls, "server": loop.mcp_sessions}
        ids = {name: found[0].id for name, found in (rows | {"event": loop.events}).items()}
        address = "/solidloop" + path.format(loop=loop.id, **ids)
        with deleting_before(site, number) as reached:
            response = admin.submit(address, **form) if path in ACTIONS else admin.get(address)
        assert response.status_code in (200, 204, 404, 409), response.text
        site.sql("DELETE FROM solid_loop.loops")
        if not reached:
            break
    assert number
