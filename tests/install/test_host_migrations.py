"""Our commands and Flask-Migrate's, in a host with the stock env.py."""

from pathlib import Path

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import ConfigurationError, Loop, SolidLoop
from flask_solidloop.store.migrations import check_schema, head

# The stock env.py calls a method that Flask-SQLAlchemy has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:'get_engine' is deprecated")


class Host:
    def __init__(self, url, *, migrate=True, **options):
        self.app = Flask("host")
        self.app.config["SQLALCHEMY_DATABASE_URI"] = url
        self.db = SQLAlchemy(self.app, engine_options={"poolclass": sa.NullPool})
        SolidLoop(self.app)
        if migrate:
            Migrate(self.app, self.db, **options)

    def run(self, command, status=0):
        with self.app.app_context():
            result = self.app.test_cli_runner().invoke(args=command, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def add_tickets(self):
        loop_id = sa.Column("loop_id", sa.ForeignKey(Loop.id, ondelete="SET NULL"))
        self.db.Table("tickets", sa.Column("id", sa.Integer, primary_key=True), loop_id)

    def check_schema(self):
        with self.app.app_context(), self.db.engine.connect() as connection:
            check_schema(connection)


def written():
    return [path.read_text() for path in Path("migrations/versions").glob("*.py")]


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.config.fileConfig", lambda path: None)  # It mutes other loggers.


def test_upgrade_says_what_it_did(empty_url):
    host = Host(empty_url, migrate=False)
    assert "Applied revision 0001" in host.run("solidloop upgrade")
    assert host.run("solidloop upgrade") == "The Flask-SolidLoop tables are up to date.\n"
    host.check_schema()


def test_upgrade_names_the_setting_when_the_database_is_missing(server_url):
    output = Host(sa.make_url(server_url).set(database="mistyped")).run("solidloop upgrade", 1)
    assert '"mistyped" does not exist' in output
    assert "SQLALCHEMY_DATABASE_URI" in output


@pytest.mark.parametrize("include_schemas", [False, True])
def test_the_host_sees_none_of_our_tables_and_can_refer_to_a_loop(empty_url, include_schemas):
    host = Host(empty_url, include_schemas=include_schemas)
    host.run("db init")
    host.run("solidloop upgrade")
    host.run("db migrate")
    assert written() == []

    host.add_tickets()
    host.run("db migrate")
    host.run("db upgrade")
    host.run("db migrate")
    [revision] = written()
    assert "solid_loop.loops.id" in revision
    assert revision.count("op.create_table") == revision.count("op.drop_table") == 1


@pytest.mark.parametrize("schema", ["solid_loop", "dramatiq"])
def test_a_host_that_lives_in_one_of_our_schemas_drops_only_its_own_tables(
    empty_url, empty, schema
):
    Host(empty_url).run("solidloop upgrade")
    with empty.begin() as connection:
        connection.exec_driver_sql(f"CREATE TABLE {schema}.retired (id int)")
    host = Host(sa.make_url(empty_url).update_query_dict({"options": f"-csearch_path={schema}"}))
    host.run("db init")
    host.run("db migrate")
    [revision] = written()
    assert "op.drop_table('retired')" in revision
    assert revision.count("op.drop_") == 1


def test_after_install_db_upgrade_alone_sets_up_a_new_database(empty_url, solidloop_database):
    developer = Host(solidloop_database)
    developer.run("db init")
    developer.run("solidloop install")
    assert "Nothing to add" in developer.run("solidloop install")
    [revision] = written()
    assert f'upgrade_schema("{head()}")' in revision
    developer.add_tickets()
    developer.run("db upgrade")
    developer.run("db migrate")

    production = Host(empty_url)
    production.add_tickets()
    production.run("db upgrade")
    production.check_schema()
    production.run("db check")

    production.run("db downgrade base")
    production.check_schema()
    production.run("db upgrade")


def test_an_installed_revision_refuses_to_be_printed_as_sql(empty_url):
    host = Host(empty_url)
    host.run("db init")
    host.run("solidloop install")
    with pytest.raises(ConfigurationError, match="cannot be printed with --sql"):
        host.run("db upgrade --sql")


def test_install_says_what_the_host_lacks(empty_url):
    assert "Migrate(app, db)" in Host(empty_url, migrate=False).run("solidloop install", 1)
    host = Host(empty_url)
    assert "flask db init" in host.run("solidloop install", 1)

    host.run("db init --directory elsewhere")
    host.run("db revision --directory elsewhere")
    host.run("db revision --directory elsewhere --head base")
    assert "flask db merge" in host.run("solidloop install --directory elsewhere", 1)
