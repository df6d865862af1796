"""Reads a loop's tools and system prompt, and stores them: later requests repeat them exactly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from flask_solidloop.content import storable
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.agent_settings import servers_of, setting
from flask_solidloop.engine.state.change import Change, Control
from flask_solidloop.engine.state.commit import conclude
from flask_solidloop.engine.state.held_controls import holding_controls
from flask_solidloop.engine.steps.base import EndStep
from flask_solidloop.engine.steps.call_context import LoopContext
from flask_solidloop.errors import ConfigurationError, Pause, Postpone
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.store.host_session import commit_keeping_rows, expire_ours
from flask_solidloop.store.models import McpSession
from flask_solidloop.store.queries import loops, sessions
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_transient

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.step import TurnStep


def brief(step: TurnStep) -> None:
    agent, memory, ctx = step.agent, step.memory, LoopContext(step.agent)
    servers = servers_of(agent)
    has_hook = bool(servers) and agent._overrides("on_mcp_session")
    prompt = None if has_hook else setting(agent, "system_prompt")

    # A session that has been used may hold state on its server, such as a browser or a login.
    was_used = servers and (has_hook or step.loop.steps)
    earlier = sessions.read(step.session.connection(), step.loop.id) if was_used else []
    found, known = [], {session.name: session.state for session in earlier}
    for server in servers.values():
        commit_keeping_rows(step.session)
        client = Client(server, ctx, step.mcp_log.of(server.name), known.get(server.name))
        with ctx.raising_outages():
            state, listed = client.connect()
        found.append((server, server._offer(listed), state))
    check_names((server.name, tools) for server, tools, _ in found)

    with _fenced(step) as (change, loop):
        sessions.keep_only(change.connection, loop.id, list(servers))
        memory.sessions = [
            sessions.save(change.connection, loop.id, server.name, server._kind, state, tools)
            for server, tools, state in found
        ]
        step.mcp_log.session_ids = {session.name: session.id for session in memory.sessions}
        if not has_hook:
            _store_prompt(step, change, loop, prompt)
    if has_hook:
        _run_hook(step)


def check_names(offers: Iterable[tuple[str, list[OfferedTool]]]) -> None:
    owners: dict[str, str] = {}
    for server, tools in offers:
        for tool in tools:
            if tool.name in owners:
                raise ConfigurationError(
                    f"{owners[tool.name]!r} and {server!r} both offer a tool {tool.name!r}. Give "
                    "one of them a prefix=, or leave the tool out with tools=."
                )
            owners[tool.name] = server


def _run_hook(step: TurnStep) -> None:
    """The system prompt is read after it, since it may fetch what the prompt is made of."""
    controls: list[Control] = []
    try:
        with holding_controls(step.loop, controls):
            for session in step.memory.sessions:
                step.agent.on_mcp_session(step.session.get_one(McpSession, session.id))
    except (McpFault, Pause, Postpone):
        raise
    except Exception as error:
        if is_transient(error):
            raise
        why = f"on_mcp_session raised {failures.describe(error)}"
        raise EndStep(step.failing(Reason.HOOK_ERROR, why)) from error
    prompt = setting(step.agent, "system_prompt")
    with _fenced(step) as (change, loop):
        change.controls += controls
        step.memory.sessions = sessions.read(change.connection, loop.id)
        _store_prompt(step, change, loop, prompt)


def _store_prompt(step: TurnStep, change: Change, loop: LoopRow, prompt: str | None) -> None:
    step.memory.system_prompt = prompt and storable(prompt)
    loops.set_system_prompt(change.connection, loop.id, step.memory.system_prompt)
    loop.briefed_at = step.memory.briefed_at = change.now


@contextmanager
def _fenced(step: TurnStep) -> Iterator[tuple[Change, LoopRow]]:
    """A commit in the middle of the turn. If the claim is gone, so is the rest of the turn."""
    with step.shift.in_line(step.session):
        change = Change(step.runtime)
        step.runtime.restore_role(change.connection)
        if loop := step.fence(change):
            yield change, loop
            conclude(change)
            expire_ours(step.session)
            commit_keeping_rows(step.session)
    if loop is None or loop.claim != step.claim.token:
        raise EndStep(step.hand_back)
