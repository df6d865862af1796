"""Asks an agent's model for one turn, through the agent's middleware and outside any step."""

from copy import copy
from dataclasses import replace

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.api.replay.comparison import ModelTurn, Spend
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.agent_settings import TurnSettings, servers_of
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.steps.call_context import LoopContext
from flask_solidloop.engine.steps.turn.decide import Attempt
from flask_solidloop.engine.steps.turn.deferred_calls import unwrap_calls
from flask_solidloop.engine.steps.turn.initialize import require_unique_names
from flask_solidloop.engine.steps.turn.request_plan import RequestPlan, detach_from_cache
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ChatMessage, Finish, ModelRequest, Reply, Usage, is_paused
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.reasoning_check import ask
from flask_solidloop.llm.tool_params import has_tools, without_tools
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.protocol import LEGACY_VERSIONS
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.middleware.stack import Next, bind, call_layers
from flask_solidloop.middleware.turn import Turn, set_request
from flask_solidloop.store.queries.sessions import SessionRow

MAX_CONTINUATIONS = 10


def todays_tools(agent: AnyAgent, stored: list[SessionRow]) -> list[SessionRow]:
    """List each server's tools. A local toolset is not initialized, which would run its hook."""
    states, rows = {session.name: session.state for session in stored}, []
    for server in servers_of(agent).values():
        state = None
        if server.kind == "in_process":
            state = states.get(server.name) or SessionState("legacy", LEGACY_VERSIONS[0])
        client = Client(server, LoopContext(agent), lambda record: None, state)
        tools = server.offer(client.list_tools())
        assert client.state
        rows.append(SessionRow(0, server.name, server.kind, client.state, tools))
    require_unique_names((row.name, row.tools) for row in rows)
    return rows


class ReplayLayers:
    """Runs one turn's stack. Its methods stand for the built-in layers, and store nothing."""

    def __init__(
        self, runtime: Runtime, agent: AnyAgent, history: LoopHistory, provider: Provider | None
    ) -> None:
        """`provider` takes the place of the agent's, and of any that a layer chooses."""
        self._runtime, self._agent, self._history, self._provider = (
            runtime,
            agent,
            history,
            provider,
        )
        self._settings = TurnSettings.of(agent)
        self._spend = Spend()
        self.left_out_tools = False
        """Whether the request had tools that the provider runs. They might act a second time."""

    def run(self) -> ModelTurn:
        stack = copy(self._runtime.llm_middlewares)
        self._agent.configure_llm_middlewares(stack)
        turn = Turn(self._agent, self._provider or self._settings.providers[0])
        call_layers(bind(stack, self), turn)
        if not isinstance(reply := turn.reply, Reply):
            raise ConfigurationError("The turn has no reply: a middleware left out call_next.")
        unwrap_calls(reply, self._history.sessions)  # Those that a layer has made.
        text = reply.content or reply.refusal or ""
        return ModelTurn(text, reply.tool_calls, self._spend, reply.finish is Finish.STOP)

    def _pass(self, turn: Turn, call_next: Next[Turn]) -> None:
        call_next(turn)

    error_handling = agent_initialization = event_logging = response_parsing = _pass

    def message_building(self, turn: Turn, call_next: Next[Turn]) -> None:
        request, attempt = replace(turn.request), Attempt(self._settings, may_compact=False)
        RequestPlan(self._history, attempt, turn.provider).fill(request)
        detach_from_cache(request)
        set_request(turn, turn.provider, request)
        call_next(turn)

    def network_calling(self, turn: Turn, call_next: Next[Turn]) -> None:
        turn.provider = self._provider or turn.provider
        if has_tools(turn.request.params):
            turn.request.params, self.left_out_tools = without_tools(turn.request.params), True
        for _ in range(MAX_CONTINUATIONS):
            turn.reply = reply = self._ask(turn.provider, turn.request)
            if reply.tool_calls or not is_paused(reply):
                break
            so_far = ChatMessage("assistant", reply.content, reply.reasoning, native=reply.native)
            turn.request.messages.append(so_far)
        call_next(turn)

    def _ask(self, provider: Provider, request: ModelRequest) -> Reply:
        reply = ask(provider, request, self._runtime.transport_of(self._agent.name))
        unwrap_calls(reply, self._history.sessions)
        usage = reply.usage or Usage()
        self._spend += Spend(
            usage.prompt, usage.completion, provider.cost(reply.usage, reply.model)
        )
        return reply
