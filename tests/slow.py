"""Leaves out the tests that install packages or start many programs, unless they are asked for."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests marked slow too")


def pytest_collection_modifyitems(config, items):
    were_named = config.args_source is not pytest.Config.ArgsSource.TESTPATHS
    if not were_named and not config.getoption("slow"):
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("slow")])
        items[:] = [it for it in items if not it.get_closest_marker("slow")]
