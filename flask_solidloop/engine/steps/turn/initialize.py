"""Lists a loop's tools, reads its system prompt, and stores both for later requests to repeat."""

from collections.abc import Callable, Iterable
from typing import Any

from flask_solidloop.agent import overrides
from flask_solidloop.content import storable
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.agent_settings import servers_of, setting
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.state.change import Change, Control
from flask_solidloop.engine.state.commit import never_retry
from flask_solidloop.engine.state.held_controls import holding_controls
from flask_solidloop.engine.steps.base import ClaimLost, EndStep, Step
from flask_solidloop.engine.steps.call_context import LoopContext
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.turn.outcome import Failed
from flask_solidloop.errors import ConfigurationError, Pause, Postpone
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.store.host_session import commit_keeping_rows, expire_ours
from flask_solidloop.store.models import McpSession
from flask_solidloop.store.queries import loops, sessions
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_transient


def initialize(step: Step[LoopRow, Any], history: LoopHistory, mcp_log: McpLog) -> None:
    """Connect to the agent's servers, and put the tools and the prompt in `history`."""
    agent, ctx, controls = step.agent, LoopContext(step.agent), list[Control]()
    servers = servers_of(agent)
    has_hook = bool(servers) and overrides(type(agent), "on_mcp_session")
    prompt = None if has_hook else _read_prompt(step)

    # A session that has been used may hold state on its server, such as a browser or a login.
    was_used = servers and (has_hook or step.loop.steps)
    earlier = sessions.read(step.session.connection(), step.loop.id) if was_used else []
    found, states = [], {session.name: session.state for session in earlier}
    for server in servers.values():
        commit_keeping_rows(step.session)
        client = Client(server, ctx, mcp_log.recorder(server.name), states.get(server.name))
        with step.runtime.context_of(agent), ctx.raising_transient_errors():
            state, listed = client.connect()
        found.append((server, server.offer(listed), state))
    require_unique_names((server.name, tools) for server, tools, _ in found)

    def store_sessions(change: Change, loop: LoopRow) -> None:
        sessions.keep_only(change.connection, loop.id, list(servers))
        rows = [
            sessions.save(change.connection, loop.id, server.name, server.kind, state, tools)
            for server, tools, state in found
        ]
        history.set_sessions(rows)
        mcp_log.session_ids = {row.name: row.id for row in rows}
        if not has_hook:
            store_prompt(change, loop)

    def store_prompt(change: Change, loop: LoopRow) -> None:
        if has_hook:  # It may have called controls, and changed the sessions.
            change.controls += controls
            history.set_sessions(sessions.read(change.connection, loop.id))
        history.system_prompt = prompt and storable(prompt)
        loops.set_system_prompt(change.writes, loop.id, history.system_prompt)
        loop.initialized_at = history.initialized_at = change.now

    _commit_within_turn(step, store_sessions)
    if has_hook:
        with holding_controls(step.loop, controls):
            _run_hook(step, history)
        prompt = _read_prompt(step)  # The hook may have fetched what it is made of.
        _commit_within_turn(step, store_prompt)


def require_unique_names(offers: Iterable[tuple[str, list[OfferedTool]]]) -> None:
    """`offers` are each server's name and tools."""
    owners: dict[str, str] = {}
    for server, tools in offers:
        for tool in tools:
            if tool.name in owners:
                raise ConfigurationError(
                    f"{owners[tool.name]!r} and {server!r} both offer a tool {tool.name!r}. Give "
                    "one of them a prefix=, or leave the tool out with tools=."
                )
            owners[tool.name] = server


def _read_prompt(step: Step[LoopRow, Any]) -> str | None:
    with step.runtime.context_of(step.agent):
        prompt: str | None = setting(step.agent, "system_prompt")
    return prompt


def _run_hook(step: Step[LoopRow, Any], history: LoopHistory) -> None:
    try:
        for session in history.sessions:
            step.agent.on_mcp_session(step.session.get_one(McpSession, session.id))
    except Exception as error:
        if isinstance(error, McpFault | Pause | Postpone) or is_transient(error):
            raise
        why = f"on_mcp_session raised {failures.describe(error)}"
        raise EndStep(Failed(Reason.HOOK_ERROR, why)) from error


def _commit_within_turn(step: Step[LoopRow, Any], store: Callable[[Change, LoopRow], None]) -> None:
    """Raise `ClaimLost` if the claim is gone before this commit, or by a control in it."""
    locked: list[LoopRow] = []

    def edit(change: Change, loop: LoopRow | None) -> None:
        locked.append(step.fence(change, loop)[0])
        store(change, locked[0])

    step.commit(edit, never_retry)
    expire_ours(step.session)
    if locked[0].claim != step.claim.token:
        raise ClaimLost
