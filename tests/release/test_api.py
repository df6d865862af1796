import re

import pytest

import flask_solidloop
import flask_solidloop.testing
from tests.docs.pages import ROOT
from tests.release import api

PUBLIC = {
    name: getattr(module, name)
    for module in (flask_solidloop, flask_solidloop.testing)
    for name in module.__all__
}
NOT_THE_MANUAL = ("architecture.md", "changelog.md", "contributing.md")


def words_in_code(page):
    code = re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S)
    return set(re.findall(r"[\w-]+", " ".join(code)))


PAGES = [words_in_code(p) for p in (ROOT / "docs").glob("*.md") if p.name not in NOT_THE_MANUAL]


def pinned_names():
    """Each name of api.txt, with the class or the command that it belongs to, if any."""
    for line in api.PINNED.read_text().splitlines():
        if top := re.match(r"(?:class |flask solidloop )?(\w[\w-]*)", line):
            owner, names = top[1], [top[1]]
        elif member := re.match(r" +(?:\w+ = '(\w+)'|(?![A-Z])([\w-]+))", line):
            names = [member[1] or member[2]]  # An enum's members equal their text.
        else:
            continue
        for name in names + re.findall(r"[(,] ?\**(\w+)=", line):
            if not name.startswith("__"):
                yield owner, name


def is_shown(owner, name):
    """Whether one page has the name and its owner: `ToolCall`, or an instance, `tool_call`."""
    owners = {owner, owner.lower(), re.sub(r"(?<=[a-z])(?=[A-Z])", "_", owner).lower()}
    return any(owners & words and {name, name.upper()} & words for words in PAGES)


def test_the_public_api_is_the_pinned_one():
    """After a change that you mean, run `python -m tests.release.api`."""
    assert api.describe() == api.PINNED.read_text()


def test_the_manual_shows_every_pinned_name():
    pinned = list(pinned_names())
    assert {("Loop", "send"), ("Provider", "api_key"), ("worker", "--threads")} <= set(pinned)
    assert [f"{owner}.{name}" for owner, name in pinned if not is_shown(owner, name)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_that_names_its_arguments(name):
    assert list(api.undocumented(name, PUBLIC[name])) == []
