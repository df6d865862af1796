"""docs/reference.md says what the source does."""

import ast
import re
from datetime import timedelta
from pkgutil import resolve_name

import click

from flask_solidloop.cli import commands
from flask_solidloop.cli.checks import CHECKS
from tests.docs.pages import ROOT
from tests.release import api

LIMITS = {
    "A message's text": "engine.api.inputs:LONGEST_MESSAGE",
    "An image or a document": "content:MAX_ATTACHMENT_BYTES",
    "A message's files, together": "content:MAX_FILES_BYTES",
    "The files of a tool's result": "content:MAX_FILES_BYTES",
    "The files in one request": "content:MAX_FILES_BYTES",
    "The files of a worker's running turns": "engine.runtime.file_semaphore:CAPACITY",
    "State, as JSON": "limits:LARGEST_JSON",
    "A key": "engine.api.inputs:LONGEST_KEY",
    "A title": "engine.api.inputs:LONGEST_TITLE",
    "A time to start or send at": "limits:FURTHEST",
    "A model's reply": "llm.incoming:MAX_REPLY_BYTES",
    "A model's stream": "llm.incoming:MAX_STREAM_BYTES",
    "Tool calls in one turn": "engine.steps.turn.decide:MAX_CALLS",
    "Answers that miss the output type": "engine.steps.turn.decide:MAX_INVALID_ANSWERS",
    "A tool's result, in a prompt": "engine.steps.turn.prompt_history:RESULT_SHARE",
    "A tool's result, in a live stream": "store.queries.progress:LONGEST_RESULT",
    "Children within children": "engine.steps.tool.decide:DEEPEST_CHILD",
    "Our own wait before a retry": "engine.runtime.failures:LONGEST_BACK_OFF",
    "A provider's wait, with a fallback left": "engine.steps.turn.decide:LONGEST_WAIT",
    "A provider's wait, with none left": "engine.steps.turn.decide:LONGEST_LAST_WAIT",
    "A call that keeps losing its transaction": "engine.steps.tool.decide:MAX_INTERRUPTIONS",
    "A hook that runs after the commit": "engine.state.hooks:MAX_ATTEMPTS",
    "A job that no worker has the agent for": "engine.steps.claim:UNKNOWN_AGENT_SECONDS",
    "A stored error": "engine.state.transitions:LONGEST_ERROR",
    "A request to your toolset": "web.mcp_request:MAX_BODY_BYTES",
    "A batch of requests": "web.mcp_request:MAX_BATCH",
    "A caller's idempotency key": "web.mcp_request:LONGEST_KEY",
    "A resource's URI": "mcp.resource:_LONGEST_URI",
    "A server's reply": "mcp.transport:MAX_REPLY_BYTES",
    "A server's list": "mcp.client:MAX_PAGES",
    "A client's requestState": "web.mcp_signed_questions:STATE_SECONDS",
    "A question in a client's session": "web.mcp_streamed_questions:LONGEST_WAIT",
    "An authorization server's reply": "mcp.oauth.addresses:MAX_DOCUMENT_BYTES",
    "A person's time at a consent screen": "engine.oauth.sign_in:ATTEMPT_SECONDS",
}
UNITS = {"MiB": 2**20, "%": 0.01, "years": timedelta(days=365.25)}


def rows(heading, page="reference.md"):
    """The cells of the tables under a heading, without their heads."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    lines = re.findall(r"^\|(?!-)(.*)\|\n(?!\|-)", section + "\n", re.MULTILINE)
    return [[cell.strip().replace("`", "") for cell in line.split("|")] for line in lines]


def test_each_setting_is_there_with_its_default():
    stated = {name: ast.literal_eval(default) for name, default, _ in rows("Settings")}
    assert stated == api.settings()


def test_each_command_is_there_with_its_options():
    stated = {}
    for name, takes, _ in rows("Commands"):
        if name:
            stated[name] = options = set()
        options.update(re.findall(r"-[\w-]+", takes))
    assert stated == {
        name: {
            flag
            for each in api.parameters(command)
            if isinstance(each, click.Option)
            for flag in each.opts
        }
        for name, command in commands.commands.items()
    }


def test_each_limit_is_the_one_in_the_source():
    def amount(text):
        number, unit = re.match(r"([\d,]+) ?(\S+)", text).groups()
        return int(number.replace(",", "")) * UNITS.get(unit, 1)

    assert {what: amount(limit) for what, limit, _ in rows("Limits")} == {
        what: resolve_name(f"flask_solidloop.{constant}") for what, constant in LIMITS.items()
    }


def test_each_health_check_is_explained():
    assert [name for name, *_ in rows("Health checks", "deploying.md")] == list(CHECKS)
