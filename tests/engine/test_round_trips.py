"""What a step sends to PostgreSQL, as a host's APM sees it through psycopg's `cursor_factory`."""

import re
from collections import namedtuple

import psycopg
import pytest

from flask_solidloop.engine.maintenance.waker import wake_waiters
from flask_solidloop.engine.runtime import history_cache
from flask_solidloop.store.queries.loops import clock
from flask_solidloop.testing import call, run_jobs, script

Statement = namedtuple("Statement", "writes rows")


@pytest.fixture
def statements():
    return []


@pytest.fixture
def site(make_site, statements):
    class Watched(psycopg.Cursor):
        def execute(self, query, *args, **options):
            super().execute(query, *args, **options)
            writes = re.findall(r"(?:INSERT INTO|UPDATE|DELETE FROM) \w+\.(\w+)", query)
            statements.append(Statement(set(writes), self.rowcount))
            return self

    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"cursor_factory": Watched}})
    site.tools.tool(lambda: "Read.", name="read", read_only=True)
    site.tools.tool(lambda: "Written.", name="write")
    yield site
    site.check()


def test_a_commits_writes_are_one_statement(site, statements):
    script(agent := site.agent(), call("read"), [call("read"), call("read")], "Done.")
    site.start(agent)
    site.finish(site.claim())
    for _ in range(4):
        step = site.claim()
        statements.clear()
        site.finish(step)
        [writes] = [each.writes for each in statements if each.writes]
        assert {"events", "messages", "loops"} <= writes


@pytest.mark.parametrize(("tool", "sequential"), [("read", None), ("write", None), ("read", True)])
def test_a_calls_claim_and_commit_read_few_of_its_siblings(site, statements, tool, sequential):
    agent = site.agent(sequential_tool_calls=sequential)
    script(agent, [call(tool) for _ in range(60)], "Done.")
    loop = site.start(agent)
    site.finish(site.claim())
    for _ in range(5):
        job = site.jobs()[0]
        statements.clear()
        site.finish(site.claim(job))
        assert sum(each.rows for each in statements) < 20
    run_jobs()
    assert (loop.output, {made.attempts for made in loop.tool_calls}) == ("Done.", {1})


def test_the_waker_leaves_the_statements_prepared(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0})
    with site.runtime.engine.begin() as connection:
        clock(connection)
    wake_waiters(site.runtime)
    assert site.sql("SELECT FROM pg_prepared_statements WHERE statement LIKE 'SELECT clock_%'")


def test_the_history_cache_is_bounded_by_bytes(site, monkeypatch):
    monkeypatch.setattr(history_cache, "MAX_BYTES", 500_000)
    site.tools.tool(lambda: None, name="refund", requires_approval=True)
    script(agent := site.agent(), *[call("refund")] * 6)
    cache = site.runtime.history_cache
    loops = [site.run(agent, "x" * size) for size in [100_000] * 5 + [600_000]]
    assert [bool(cache.copy_of(loop.id).entries) for loop in loops] == [0, 0, 0, 1, 1, 0]
    assert 400_000 < cache.size <= 500_000
