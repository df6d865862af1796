"""A later revision builds an index beside live work."""

import pytest
import sqlalchemy as sa

from flask_solidloop.store import migrations
from flask_solidloop.testing import script
from tests.harness.waiting import until

INDEX = """
transactional = False
def upgrade(op):
    op.create_index("by_title", "loops", ["title"], schema="solid_loop",
                    postgresql_concurrently=True, if_not_exists=True)
"""
BUILDER = "SELECT pid FROM pg_stat_progress_create_index WHERE datname = current_database()"
IS_VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'solid_loop.by_title'::regclass"


@pytest.fixture
def build(site, release):
    """An upgrade whose build waits for `writer`, an open transaction that has written to loops."""
    script(agent := site.agent(), "Before.", "During.")
    site.run(agent)
    release(INDEX)
    strict = {"options": "-c idle_in_transaction_session_timeout=500"}
    engine = sa.create_engine(site.url, poolclass=sa.NullPool, connect_args=strict)
    with site.runtime.engine.connect() as writer:
        writer.exec_driver_sql("LOCK solid_loop.loops IN ROW EXCLUSIVE MODE")
        upgrading = site.meanwhile(migrations.upgrade, engine)
        site.until_blocked()
        yield agent, writer, upgrading


def test_loops_run_while_it_is_built_however_long_that_takes(site, build):
    agent, writer, upgrading = build
    assert site.run(agent).output == "During."
    site.commit()
    slow = """SELECT 1 FROM pg_stat_activity WHERE query_start < now() - interval '0.7 s'
              AND datname = current_database() AND wait_event_type = 'Lock'"""
    until(lambda: site.sql(slow))
    writer.rollback()
    assert (upgrading.result(30), site.sql(IS_VALID)) == (["9000"], [(True,)])


def test_a_build_that_was_cut_off_is_started_again(site, build):
    _, writer, upgrading = build
    site.sql(f"SELECT pg_cancel_backend(({BUILDER}))")
    assert isinstance(upgrading.exception(30), sa.exc.OperationalError)
    writer.rollback()
    assert site.sql(IS_VALID) == [(False,)]
    assert (migrations.upgrade(site.runtime.engine), site.sql(IS_VALID)) == (["9000"], [(True,)])


def test_the_second_revision_holds_up_no_query_while_it_waits_for_a_lock(site):
    site.sql("UPDATE solid_loop.solid_loop_version SET version_num = '0001'")
    with site.runtime.engine.connect() as reader:
        reader.exec_driver_sql("SELECT 1 FROM solid_loop.loops")
        upgrading = site.meanwhile(migrations.upgrade, site.runtime.engine)
        site.until_blocked()
        query = "SET LOCAL statement_timeout = '20s'; UPDATE solid_loop.loops SET title = ''"
        assert (site.sql(query), upgrading.done()) == (None, False)
    assert upgrading.result(30) == ["0002"]
