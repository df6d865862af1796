"""The built-in model middleware, outermost first."""

from copy import deepcopy

from flask_solidloop.engine import briefing, compaction, output, prompt, turn_endings
from flask_solidloop.engine.middleware import Next, Stack
from flask_solidloop.engine.step import Verdict
from flask_solidloop.engine.turn import Turn
from flask_solidloop.llm.chat import Usage
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.faults import ProviderError
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.mcp.faults import McpFault
from flask_solidloop.store.host_session import commit_keeping_rows


def error_handling(turn: Turn, call_next: Next[Turn]) -> None:
    """Decides between a retry, a fallback, a compaction and a failed loop."""
    try:
        call_next(turn)
    except ProviderError as error:
        raise Verdict(turn_endings.of_provider_error(turn._step, error)) from error
    except McpFault as fault:
        raise Verdict(turn_endings.of_mcp_fault(turn._step, fault)) from fault


def agent_initialization(turn: Turn, call_next: Next[Turn]) -> None:
    """Reads the tools and the system prompt, if the loop starts, reopens, resumes or compacted."""
    if turn._step.loop.briefed_at is None:
        briefing.brief(turn._step)
    call_next(turn)


def message_building(turn: Turn, call_next: Next[Turn]) -> None:
    """Fills `turn.request` from the history, or asks for a summary if that has grown too long."""
    step, provider = turn._step, turn.provider
    settings, request = step.settings, turn.request
    history = prompt.History(step.memory, prompt.window_of(step.loop, provider))
    request.params = deepcopy(provider.params) | request.params
    request.headers = provider.headers | request.headers
    request.quirks = frozenset(step.loop.quirks)

    if head := compaction.head_of(history, settings.compaction, step.loop.overflow_tokens):
        step.cut = compaction.ask_for_summary(request, history, head)
        step.estimate = prompt.tokens_of(request.messages[0])
    else:
        history.fill(request)
        request.reasoning_strategies = settings.reasoning_strategies
        if settings.output_type:
            request.output_schema = output.schema(settings.output_type)
        step.estimate = history.estimate
    if step.is_customised:
        prompt.unshare(request)
    call_next(turn)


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
    draft, reply = step.draft, None
    try:
        with step.shift.broadcast.showing(draft):
            turn.reply = reply = step.exchange.read(None if turn.is_compaction else draft.write)
        draft.charge(turn.provider, reply)
    finally:
        written = reply.content + reply.reasoning if reply else draft.text("content")
        if (reply or written) and not (reply and reply.usage):
            draft.charge_estimate(turn.provider, Usage(step.estimate, prompt.tokens_in(written)))


def network_calling(turn: Turn, call_next: Next[Turn]) -> None:
    """Sends the request. What earlier layers wrote is committed, to free the connection."""
    step = turn._step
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
