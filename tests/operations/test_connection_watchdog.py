"""The watchdog leaves connections alone that are only slow. test_fleet.py has silent ones."""

import pytest

from flask_solidloop.store import connection_watchdog


@pytest.fixture
def check(site, monkeypatch):
    monkeypatch.setattr(connection_watchdog, "POOLED_SECONDS", 0)
    monkeypatch.setattr(connection_watchdog, "IDLE_SECONDS", 0)
    watchdog = site.runtime.watchdog
    return lambda: [watchdog.check() for _ in range(2)]


def test_a_statement_that_the_server_is_working_on(site, check):
    with site.runtime.engine.begin() as holder:
        holder.exec_driver_sql("LOCK note")
        waiting = site.meanwhile(site.notes)
        site.until_blocked()
        check()
    assert waiting.result(30) == []


def test_a_result_that_the_host_reads_slowly(site, check):
    with site.runtime.engine.connect() as connection:
        rows = connection.connection.cursor().stream("SELECT generate_series(1, 100000)")
        for (number,) in rows:
            if number == 99_999:
                check()
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1


def test_connections_get_keepalives_unless_the_host_sets_its_own(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"keepalives_idle": 77}})
    with site.runtime.side_engine() as engine, engine.connect() as connection:
        given = connection.connection.dbapi_connection.info.get_parameters()
    assert (given["keepalives_idle"], given["tcp_user_timeout"]) == ("77", "25000")
