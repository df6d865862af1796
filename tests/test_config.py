from datetime import timedelta

import pytest
from flask import Flask

from flask_solidloop import ConfigurationError
from flask_solidloop.config import Settings


def read(**config):
    return Settings.from_config({f"SOLIDLOOP_{key}": value for key, value in config.items()})


def test_the_apps_other_settings_are_none_of_our_business():
    assert Settings.from_config(Flask(__name__).config) == Settings()


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("LEASE_SECONDS", 0.5, 0.5),
        ("LEASE_SECONDS", " 30 ", 30),
        ("LEASE_SECONDS", timedelta(minutes=1), 60),
        ("SHUTDOWN_SECONDS", 0, 0),
        ("MAX_RECLAIMS", "3", 3),
        ("REAP_INTERVAL", None, None),
        ("REAP_INTERVAL", "None", None),
        ("LOOP_RETENTION", "", None),
        ("LOOP_RETENTION", timedelta(days=30), 30 * 86400),
        ("ADMIN_PREFIX", "agents", "/agents"),
        ("ADMIN_PREFIX", "/staff/agents/", "/staff/agents"),
        ("ADMIN_PREFIX", None, None),
    ],
)
def test_a_setting_is_read_as_it_was_meant(key, given, meant):
    assert getattr(read(**{key: given}), key.lower()) == meant


@pytest.mark.parametrize(
    ("key", "given", "wanted"),
    [
        ("LEASE_SECONDS", 0, "seconds above zero"),
        ("LEASE_SECONDS", "15s", "seconds above zero"),
        ("LEASE_SECONDS", None, "seconds above zero"),
        ("LEASE_SECONDS", True, "seconds above zero"),
        ("LEASE_SECONDS", float("nan"), "seconds above zero"),
        ("LEASE_SECONDS", 10**400, "seconds above zero"),
        ("SHUTDOWN_SECONDS", -1, "number of seconds"),
        ("MAX_RECLAIMS", 0, "above zero"),
        ("MAX_STREAMS", True, "whole number"),
        ("MAX_RECLAIMS", 2.5, "whole number"),
        ("EVENT_RETENTION", 0, "None to keep all"),
        ("EVENT_RETENTION", "30 days", "timedelta"),
        ("ADMIN_PREFIX", "/", "a path such as"),
        ("ADMIN_PREFIX", True, "None for no admin"),
        ("ADMIN_PREFIX", "https://example.com/agents", "a path such as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_value_is_named_with_what_would_do(key, given, wanted):
    with pytest.raises(ConfigurationError, match=f"SOLIDLOOP_{key} must be .*{wanted}") as caught:
        read(**{key: given})
    assert repr(given) in str(caught.value)


@pytest.mark.parametrize("key", ["LEASE_SECOND", "LEASE", "lease_secs"])
def test_a_mistyped_setting_gets_the_nearest_name(key):
    with pytest.raises(ConfigurationError, match=r"not a setting.*SOLIDLOOP_LEASE_SECONDS"):
        read(**{key: 5})


def test_settings_come_from_the_environment_as_flask_reads_it(monkeypatch):
    monkeypatch.setenv("FLASK_SOLIDLOOP_LEASE_SECONDS", "2.5")
    monkeypatch.setenv("FLASK_SOLIDLOOP_ADMIN_PREFIX", "null")
    config = Flask(__name__).config
    config.from_prefixed_env()
    assert Settings.from_config(config) == Settings(lease_seconds=2.5, admin_prefix=None)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
def test_the_direct_uri_may_be_pasted_from_a_hosting_provider(scheme):
    settings = read(DIRECT_DATABASE_URI=f"{scheme}://app:hunter2@db.test/shop\n")
    assert str(settings.direct_database_uri) == "postgresql+psycopg://app:***@db.test/shop"
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize("uri", ["mysql://app:hunter2@db.test/shop", "app:hunter2@db.test", 5])
def test_a_bad_direct_uri_is_refused_without_its_password(uri):
    with pytest.raises(ConfigurationError, match=r"must be a URL such as") as caught:
        read(DIRECT_DATABASE_URI=uri)
    assert "hunter2" not in str(caught.value)
