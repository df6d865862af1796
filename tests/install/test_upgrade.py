import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory
from dramatiq_postgres import schema as queue_schema

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store import migrations
from flask_solidloop.store.migrations import check_schema, head, upgrade
from flask_solidloop.store.models import metadata
from flask_solidloop.testing.postgres import temporary_database

# Alembic's own comparison passes over CHECK constraints, partial indexes and UNLOGGED.
CATALOGUE = """
    WITH ours AS (
        SELECT oid, relname, relpersistence FROM pg_class
        WHERE relnamespace = 'solid_loop'::regnamespace AND relkind = 'r'
            AND relname <> 'solid_loop_version')
    SELECT concat_ws(' ', relname, relpersistence, attname, format_type(atttypid, atttypmod),
                     attnotnull, attidentity, pg_get_expr(adbin, adrelid))
        FROM ours JOIN pg_attribute ON attrelid = ours.oid AND attnum > 0 AND NOT attisdropped
        LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
    UNION ALL SELECT concat_ws(' ', relname, conname, pg_get_constraintdef(pg_constraint.oid))
        FROM ours JOIN pg_constraint ON conrelid = ours.oid
    UNION ALL SELECT pg_get_indexdef(indexrelid) FROM ours JOIN pg_index ON indrelid = ours.oid
"""

INDEX = """
transactional = False
def upgrade(op):
    op.create_index("by_title", "loops", ["title"], schema="solid_loop",
                    postgresql_concurrently=True)
"""


def column(engine, query):
    with engine.connect() as connection:
        return connection.scalars(sa.text(query)).all()


def check(engine):
    with engine.connect() as connection:
        check_schema(connection)


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Pretends that a later version is installed, with one more revision."""

    def add(body):
        latest = head()
        shutil.copytree(migrations.history().dir, tmp_path, dirs_exist_ok=True)
        source = f"revision = '9000'\ndown_revision = {latest!r}\n{body}"
        (tmp_path / "versions/9000_later.py").write_text(source)
        later = ScriptDirectory(tmp_path)
        later.get_heads()  # Loaded once, before threads share it.
        monkeypatch.setattr(migrations, "history", lambda: later)

    return add


def test_the_migrated_schema_equals_the_models(empty, server_url):
    upgrade(empty)
    with temporary_database(server_url) as url:
        declared = sa.create_engine(url, poolclass=sa.NullPool)
        with declared.begin() as connection:
            connection.execute(sa.schema.CreateSchema("solid_loop"))
            metadata.create_all(connection)
        expected = set(column(declared, CATALOGUE))
    assert any("loops_claim_has_a_lease" in line for line in expected)
    assert set(column(empty, CATALOGUE)) == expected


def test_a_second_upgrade_does_nothing(empty):
    with pytest.raises(ConfigurationError, match=r"no Flask-SolidLoop tables.*solidloop upgrade"):
        check(empty)
    assert upgrade(empty)[0] == "0001"
    assert upgrade(empty) == []
    check(empty)
    assert column(empty, "SELECT count(*) FROM dramatiq.queue") == [0]


def test_the_jobs_of_a_host_that_already_has_the_queue_are_kept(empty):
    with empty.begin() as connection:
        queue_schema.init(connection.connection.cursor())
        connection.exec_driver_sql("INSERT INTO dramatiq.queue VALUES (gen_random_uuid(), 'mail')")
    upgrade(empty)
    assert column(empty, "SELECT queue_name FROM dramatiq.queue") == ["mail"]


@pytest.mark.parametrize(
    ("isolation", "driver"),
    [
        ("READ COMMITTED", {}),
        ("READ COMMITTED", {"prepare_threshold": 0}),
        ("SERIALIZABLE", {}),
        ("AUTOCOMMIT", {}),
    ],
)
def test_racing_upgrades_apply_each_revision_once_even_a_concurrent_index(
    empty_url, release, isolation, driver
):
    # Long enough for psycopg to prepare the poll of the others, which would keep a snapshot.
    release(INDEX.replace("(op):", "(op):\n    op.execute('SELECT pg_sleep(1.5)')"))
    connect_args = {"options": "-c lock_timeout=20s", **driver}  # So that a deadlock ends.
    engine = sa.create_engine(
        empty_url, poolclass=sa.NullPool, isolation_level=isolation, connect_args=connect_args
    )
    with ThreadPoolExecutor(4) as pool:
        applied = [revision for each in pool.map(upgrade, [engine] * 4) for revision in each]
    assert sorted(applied) == [script.revision for script in migrations.revisions()]
    valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'solid_loop.by_title'::regclass"
    assert column(engine, valid) == [True]


def test_a_revision_that_fails_leaves_the_one_before_it(empty, release):
    before = head()
    release("def upgrade(op): op.execute('CREATE TABLE half (); SELECT 1 / 0')")
    with pytest.raises(sa.exc.DataError):
        upgrade(empty)
    assert column(empty, "SELECT to_regclass('half')") == [None]
    with pytest.raises(ConfigurationError, match=rf"at revision {before}.*needs 9000.*upgrade"):
        check(empty)


def test_a_pinned_upgrade_stops_at_its_revision(empty, release):
    release(INDEX)
    assert upgrade(empty, "0001") == ["0001"]
    assert upgrade(empty)[-1] == "9000"


def test_old_code_accepts_the_tables_of_a_later_release(empty, release, monkeypatch):
    release(INDEX)
    upgrade(empty)
    monkeypatch.undo()
    check(empty)
    assert upgrade(empty) == []
    with pytest.raises(ConfigurationError, match=r"no '9000'\. Install a newer"):
        upgrade(empty, "9000")
