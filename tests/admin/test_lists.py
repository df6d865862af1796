from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from flask_solidloop.admin import listing, transcript
from flask_solidloop.testing import call, script
from tests.admin.bulk import fill
from tests.admin.scene import stage
from tests.admin.visitor import HTMX, OWN, STAFF, Visitor, routes

LISTS = ("loops", "messages", "calls", "events", "servers", "clients")


@pytest.fixture
def site(make_site):
    """Unchecked, since no engine wrote the bulk of its rows."""
    return make_site()


@contextmanager
def statements(site):
    seen = []

    def note(connection, cursor, statement, *_):
        seen.append(statement)

    sa.event.listen(site.runtime.engine, "before_cursor_execute", note)
    yield seen
    sa.event.remove(site.runtime.engine, "before_cursor_execute", note)


def walk(admin, path, kind, rel="next"):
    """The ids on each page, to the last."""
    while path:
        page = admin.page(path)
        yield page.ids(kind)
        path = page.link(rel)


def test_lists_page_by_cursor_while_rows_arrive(site, admin):
    fill(site.sql, loops=120, turns=1)
    for kind in LISTS:
        pages = walk(admin, f"/{kind}", kind)
        first = next(pages)
        fill(site.sql, loops=1, turns=1)
        assert len(first) == listing.PAGE
        assert first + [row for page in pages for row in page] == list(range(first[0], 0, -1))

    site.sql("UPDATE solid_loop.tool_calls SET status = 'awaiting_approval', finished_at = NULL")
    waiting = [row for page in walk(admin, "/approvals", "calls") for row in page]
    assert waiting == list(range(1, 127))


def test_no_page_asks_once_per_row(site, admin):
    def counts(loop_id):
        site.sql("UPDATE solid_loop.tool_calls SET status = 'interrupted', finished_at = NULL")
        for path in "", *LISTS, "approvals", f"loops/{loop_id}", f"loops/{loop_id}/changes":
            with statements(site) as seen:
                admin.page(f"/{path}")
            yield len(seen)

    admin.page("/")
    fill(site.sql, loops=1, turns=1)
    few = list(counts(1))
    fill(site.sql, loops=60, turns=30)
    assert list(counts(2)) == few


def test_filters(site, admin):
    scene = stage(site)
    waiting, completed, (child,) = scene.waiting, scene.completed, scene.completed.children

    def found(kind, /, **filters):
        return admin.page(f"/{kind}", **filters).ids(kind)

    assert found("loops", status=" Failed ") == [scene.failed.id]
    assert found("loops", agent="Digest") == [scene.paused.id]
    assert found("loops", agent="Digest", status="failed") == []
    assert found("loops", parent=f"#{completed.id}") == [child.id]
    for subject in "customer:1", "Customer 1", "customer#1", "1", "#1":
        assert found("loops", subject=subject) == found("loops")
    assert found("loops", subject="customer:2") == found("loops", search="%") == []
    for text in "GRINDER photo", "enough", '"my grinder"', "\u201cmy grinder\u201d", "ticket-7":
        assert found("loops", search=text) == [completed.id]
    assert found("loops", search=f"#{waiting.id}") == [waiting.id]

    lookup, refund = waiting.tool_calls
    assert found("calls", loop=waiting.id) == [refund.id, lookup.id]
    assert found("calls", function="refund", status="Awaiting approval") == [refund.id]
    assert found("messages", status="pending") == [waiting.pending_messages[0].id]
    assert found("messages", search="hopper", role="user") == [waiting.messages[4].id]
    assert scene.failed.events[-1].id in found("events", outcome="failed")
    first_page = set(found("events"))
    failed = set(found("events", outcome="failed"))
    assert set(found("events", outcome="ok")) & first_page == first_page - failed
    assert found("events", kind="inbound") == found("events", client=1) == found("events")[:1]
    assert found("servers", loop=waiting.id, search="shop") == [waiting.mcp_sessions[0].id]
    assert (found("clients", search="shop"), found("clients", search="bank")) == ([1], [])


def test_a_long_search_says_how_far_it_came_and_misses_nothing(site, admin, monkeypatch):
    monkeypatch.setattr(listing, "WINDOW", 20)
    monkeypatch.setattr(listing, "SCAN_SECONDS", 0)
    fill(site.sql, loops=70, turns=1)
    site.sql("UPDATE solid_loop.loops SET title = 'needle' WHERE id IN (1, 30, 31, 50)")
    assert "so far. Show all Searched back to #51" in admin.page("/loops", search="needle").text
    assert list(walk(admin, "/loops?search=needle", "loops")) == [[], [50, 31], [30], [1]]

    site.sql("UPDATE solid_loop.loops SET agent = 'Rare' WHERE id = 2")
    assert list(walk(admin, "/loops?status=completed&agent=Rare", "loops")) == [[2]]
    site.sql("UPDATE solid_loop.events SET status_code = 500 WHERE id = 3")
    assert list(walk(admin, "/events?outcome=Failed&kind=model", "events")) == [[3]]


def test_a_loop_of_5000_messages_comes_a_page_at_a_time(site, admin):
    fill(site.sql, loops=1, turns=2500)
    page = admin.page("/loops/1")
    assert sum(tag == "article" for tag, _ in page.elements) == transcript.PAGE
    assert len(page.html) < 100_000

    def positions(page):
        return [int(id[8:]) for id in page.values("id") if id.startswith("message-")]

    shown = site.sql("SELECT id FROM solid_loop.messages WHERE role <> 'tool' ORDER BY position")
    both = positions(admin.page(page.link("prev"))) + positions(page)
    assert both == [id for (id,) in shown[-2 * transcript.PAGE :]]
    assert admin.get("/solidloop/loops/1/changes?start=0").headers["HX-Refresh"] == "true"


def test_a_result_of_5_mb_is_cut_on_every_page_and_can_be_downloaded(site, admin):
    result = "é" + "0123456789" * 500_000
    site.tools.tool(lambda: result, name="export")
    agent = site.agent(compaction=None)
    script(agent, call("export"), "Done.")
    loop = site.run(agent)
    for kind in "loops", "calls", "messages", "events":
        listed = admin.page(f"/{kind}")
        for page in listed, *(admin.page(f"/{kind}/{row}") for row in listed.ids(kind)):
            assert len(page.html) < 250_000
    page = admin.page(f"/loops/{loop.id}")
    assert "Download all, 5.0 MB" in page.text
    (download,) = (href for href in page.values("href") if href.endswith("/text"))
    assert admin.get(download).text == result


def test_a_bad_filter_gets_a_400_that_names_it(admin):
    bad = {
        "loops?status=faild": "Did you mean 'failed'?",
        "loops?parent=x": "'parent'",
        "loops?subject=:a:b": "such as customer:42",
        "loops?search=%00": "'search'",
        f"loops?agent={'x' * 501}": "up to 500",
        "loops?before=-1": "'before'",
        f"calls?loop={'9' * 19}": "'loop'",
        "calls?status=1'--": "'status'",
        "messages?role=system": "'role'",
        "events?outcome=maybe": "'outcome'",
        "events?client=%D9%A3": "'client'",
        "approvals?after=1.5": "'after'",
        "?range=year": "'range'",
        "loops/1/changes?start=x": "'start'",
    }
    for path, told in bad.items():
        response = admin.get(f"/solidloop/{path}", headers=HTMX)
        assert (response.status_code, told in response.text) == (400, True), path


@pytest.mark.parametrize("row_id", [0, 2**63 - 1, 2**63])
def test_an_id_of_nothing_gets_a_404(site, admin, row_id):
    for method, path in routes(site.app, row_id):
        if str(row_id) in path and method in ("GET", "POST") and not path.endswith("changes"):
            assert admin.open(path, method=method, headers=OWN).status_code == 404, path


def test_empty_pages_say_what_to_do(admin):
    advice = {
        "": "Start one with flask solidloop worker",
        "alerts": "No worker is alive",
        "loops": "Start one here",
        "loops/new": "Put @solidloop.agent above",
        "loops?status=failed": "Nothing matches. Show all",
        "approvals": "requires_approval=True",
        "messages": "Start a loop",
        "calls": "mcps = [toolset]",
        "events": "Start a loop",
        "servers": "Start one",
        "clients": "toolset.blueprint(auth=",
    }
    for path, text in advice.items():
        assert text in admin.page(f"/{path}").text


def test_missing_tables_are_named_with_the_command_that_makes_them(site):
    site.solidloop.admin_auth(lambda request: STAFF)
    site.sql("DROP SCHEMA solid_loop CASCADE")
    response = Visitor(site).get("/solidloop/")
    assert (response.status_code, "flask solidloop upgrade" in response.text) == (503, True)
