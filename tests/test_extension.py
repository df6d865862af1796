"""Setting `SolidLoop` up, rightly and wrongly."""

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, ConfigurationError, Loop, Provider, SolidLoop
from flask_solidloop.store import host_session
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import run_jobs, script
from flask_solidloop.testing.postgres import temporary_database

NOWHERE = "postgresql+psycopg:///shop?host=/no/such/folder"


def make_app(url, db=None, **config):
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=url, **config)
    app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"poolclass": sa.NullPool}
    (db or SQLAlchemy()).init_app(app)
    return app


def define_agent(solidloop, **settings):
    usual = {"provider": Provider("test", base_url="http://model.test/v1")}
    return solidloop.agent(type("Support", (Agent,), usual | settings))


def command(app, line):
    result = app.test_cli_runner().invoke(args=line, catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def empty_url(solidloop_postgres):
    with temporary_database(solidloop_postgres) as url:
        yield url


def test_it_asks_for_flask_sqlalchemy():
    with pytest.raises(ConfigurationError, match=r"Call SQLAlchemy\(app\) or db.init_app first"):
        SolidLoop(Flask(__name__))


def test_it_names_the_wrong_database_and_the_right_one():
    with pytest.raises(ConfigurationError, match=r"has sqlite.*URI to postgresql\+psycopg://"):
        SolidLoop(make_app("sqlite://"))


def test_it_needs_a_default_database():
    with pytest.raises(ConfigurationError, match=r"no default database.*SQLALCHEMY_DATABASE_URI"):
        SolidLoop(make_app(None, SQLALCHEMY_BINDS={"other": NOWHERE}))


def test_a_bad_setting_stops_the_app_from_starting():
    with pytest.raises(ConfigurationError, match="SOLIDLOOP_LEASE_SECONDS must be"):
        SolidLoop(make_app(NOWHERE, SOLIDLOOP_LEASE_SECONDS="soon"))


def test_an_app_takes_only_one():
    app = make_app(NOWHERE)
    SolidLoop(app)
    with pytest.raises(ConfigurationError, match="has a SolidLoop already"):
        SolidLoop(app)


@pytest.mark.parametrize("name", ["upgrade", "reap"])
def test_an_app_starts_while_its_database_is_down_and_commands_name_the_setting(name):
    app = make_app(NOWHERE)
    SolidLoop(app)
    status, output = command(app, f"solidloop {name}")
    assert status == 1
    assert "Check that SQLALCHEMY_DATABASE_URI names a running database" in output


def test_a_forgotten_init_app_is_named():
    support = define_agent(SolidLoop())
    with make_app(NOWHERE).app_context(), pytest.raises(ConfigurationError, match="init_app"):
        support.start("Hello")


def test_a_forgotten_decorator_is_named(site):
    class Forgotten(Agent):
        provider = Provider("test")

    with pytest.raises(ConfigurationError, match=r"@solidloop\.agent"):
        Forgotten.start("Hello")


def test_two_agents_cannot_share_a_name():
    solidloop = SolidLoop()
    define_agent(solidloop)
    with pytest.raises(ConfigurationError, match=r"Two agents are named 'Support'.*another `name`"):
        define_agent(solidloop, __module__="billing")


@pytest.mark.parametrize("name", ["worker", "reap"])
def test_a_command_asks_for_the_upgrade(empty_url, name):
    app = make_app(empty_url)
    SolidLoop(app)
    status, output = command(app, f"solidloop {name}")
    assert status == 1
    assert "Run `flask solidloop upgrade`" in output


def test_start_asks_for_the_upgrade_and_works_after_it_with_no_restart(empty_url):
    db = SQLAlchemy()
    app = make_app(empty_url, db)
    support = define_agent(SolidLoop(app))
    with app.app_context(), pytest.raises(ConfigurationError, match="flask solidloop upgrade"):
        support.start("Hello")
    command(app, "solidloop upgrade")
    with app.app_context():
        assert support.start("Hello").status == "queued"


def test_start_refuses_the_tables_of_an_earlier_release(make_site):
    site = make_site()
    site.sql("UPDATE solid_loop.solid_loop_version SET version_num = '0000'")
    with pytest.raises(ConfigurationError, match=r"at revision 0000.*flask solidloop upgrade"):
        site.agent().start("Hello")


def test_two_apps_from_one_factory_keep_their_loops_jobs_and_scripts_apart(
    solidloop_database, empty_url
):
    db, solidloop = SQLAlchemy(), SolidLoop()
    support = define_agent(solidloop)
    upgrade(sa.create_engine(empty_url, poolclass=sa.NullPool))
    apps = {"first": make_app(solidloop_database, db), "second": make_app(empty_url, db)}

    for name, app in apps.items():
        solidloop.init_app(app)
        with app.app_context():
            script(support, f"From the {name}.")
            support.start(f"To the {name}.")
            db.session.commit()

    for name, app in apps.items():
        with app.app_context():
            loop = db.session.scalars(sa.select(Loop)).one()
            assert loop.status == "queued"
            run_jobs()
            assert [each.text for each in loop.messages] == [f"To the {name}.", f"From the {name}."]


def test_each_app_has_its_own_settings():
    solidloop = SolidLoop()
    apps = [make_app(NOWHERE, SOLIDLOOP_LEASE_SECONDS=seconds) for seconds in (1, 2)]
    for app in apps:
        solidloop.init_app(app)
    assert [app.extensions["solidloop"].settings.lease_seconds for app in apps] == [1, 2]


def test_two_extensions_share_no_agents_and_no_middleware(make_site):
    def forbid(turn, call_next):
        raise RuntimeError("This belongs to the other app.")

    other = make_site()
    other.solidloop.llm_middlewares.use(forbid)
    theirs = other.agent("Billing")

    site = make_site()
    with pytest.raises(ConfigurationError, match="Billing"):
        theirs.start("Hello")
    ours = site.agent()
    script(ours, "Hello.")
    assert site.run(ours).output == "Hello."


def test_a_new_db_is_watched_though_a_freed_one_had_its_address():
    for _ in range(300):
        db = SQLAlchemy()
        host_session.watch(db.session, before_flush=print)
        assert db.session.registry.createfunc is not db.session.session_factory
