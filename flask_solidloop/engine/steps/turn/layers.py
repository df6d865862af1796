"""The built-in model middleware, outermost first."""

from dataclasses import replace

from flask_solidloop.engine.steps.base import EndStep
from flask_solidloop.engine.steps.turn import decide, initialize, prompt_history
from flask_solidloop.engine.steps.turn.request_plan import Replan, RequestPlan
from flask_solidloop.llm.chat import Usage
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider_errors import ProviderError
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.mcp.server_errors import McpFault
from flask_solidloop.middleware.stack import Next, Stack
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store.host_session import commit_keeping_rows


def error_handling(turn: Turn, call_next: Next[Turn]) -> None:
    """Decides between a retry, a fallback, a compaction and a failed loop."""
    try:
        call_next(turn)
    except ProviderError as error:
        raise EndStep(decide.of_provider_error(turn._step, turn.provider, error)) from error
    except McpFault as fault:
        raise EndStep(decide.of_mcp_fault(turn._step, fault)) from fault


def agent_initialization(turn: Turn, call_next: Next[Turn]) -> None:
    """Reads the tools and the system prompt, if the loop starts, reopens, resumes or compacted."""
    if turn._step.loop.briefed_at is None:
        initialize.brief(turn._step)
    call_next(turn)


def message_building(turn: Turn, call_next: Next[Turn]) -> None:
    """Fills `turn.request` from the history, or asks for a summary if that has grown too long."""
    step, provider, unfilled = turn._step, turn.provider, replace(turn.request)
    plan = RequestPlan(step, provider)
    while True:
        step.plan = plan
        plan.fill(turn.request)
        turn._add_provider_settings()
        turn.request.quirks = step.runtime.history_cache.quirks.union(step.loop.quirks)
        if step.is_customised:
            prompt_history.unshare(turn.request)
        try:
            return call_next(turn)
        except Replan as replan:
            plan, turn._provider, turn.request = replan.plan, provider, replace(unfilled)


def event_logging(turn: Turn, call_next: Next[Turn]) -> None:
    """Keeps what really went out and came back, for the wire log."""
    step, earlier = turn._step, turn._step.exchange
    try:
        call_next(turn)
    finally:
        if step.exchange and step.exchange is not earlier and step.exchange.record:
            step.draft.exchanges.append((turn.provider.model, step.exchange.record))


def response_parsing(turn: Turn, call_next: Next[Turn]) -> None:
    """Reads the response into `turn.reply`, and shows its text to viewers as it arrives."""
    step, earlier = turn._step, turn._step.exchange
    call_next(turn)
    if step.exchange is None or step.exchange is earlier:
        return
    draft, reply, usage = step.draft, None, None
    try:
        with step.shift.broadcast.showing(draft):
            turn.reply = reply = step.exchange.read(None if turn.is_compaction else draft.write)
        step.model_text, usage = reply.content, reply.usage
        draft.charge(turn.provider, usage, reply.model)
    except ProviderError as error:
        if usage := error._usage:
            draft.charge(turn.provider, usage)
        raise
    finally:
        written = reply.content + reply.reasoning if reply else draft.text("content")
        if (reply or written) and not usage:
            draft.charge_estimate(
                turn.provider, Usage(step.estimate, prompt_history.tokens_in(written))
            )


def network_calling(turn: Turn, call_next: Next[Turn]) -> None:
    """Sends the request. What earlier layers wrote is committed, to free the connection."""
    step = turn._step
    if step.plan and turn.reply is None:
        step.plan.check_fits(turn.provider)
    commit_keeping_rows(step.session)
    transport = step.runtime.transport_of(step.loop.agent)
    step.exchange = exchange = Exchange(turn.provider, turn.request, transport)
    if step.cancelled:
        exchange.abort()
    try:
        exchange.open()
    finally:
        step.draft.was_sent |= exchange.record is not None
    call_next(turn)


def parse_xml_tool_calls(turn: Turn, call_next: Next[Turn]) -> None:
    """For models that write `<tool_call>` in their text. Switch it on with `stack.use`."""
    call_next(turn)
    if turn.reply and not turn.is_compaction:
        extract_xml_calls(turn.reply, turn.request.tools)


def built_in() -> Stack[Turn]:
    return Stack(
        outer=[error_handling, agent_initialization, message_building],
        inner=[event_logging, response_parsing, network_calling],
    )
