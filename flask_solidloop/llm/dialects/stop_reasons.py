"""What each reason for stopping means. One table serves all dialects, as gateways pass them on."""

from flask_solidloop.llm.chat import Finish, Reply
from flask_solidloop.llm.provider_errors import (
    Fault,
    ModelUnavailable,
    ProviderError,
    discarded_reply,
)

_CALLED = {"tool_calls", "function_call", "tool_use"}
_PAUSED = {"pause_turn", "compaction"}
_FINISHES = {
    **dict.fromkeys(["", "stop", "end_turn", "stop_sequence", *_CALLED, *_PAUSED], Finish.STOP),
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens", "continuation"], Finish.LENGTH),
    **dict.fromkeys(["content_filter", "refusal", "sensitive", "safety"], Finish.REFUSED),
    **dict.fromkeys(["recitation", "prohibited_content", "guardrail_intervened"], Finish.REFUSED),
}
# With these, the reply is discarded.
_FAULTS = {
    **dict.fromkeys(["model_context_window_exceeded", "model_length"], Fault.OVERFLOW),
    **dict.fromkeys(
        [
            *("error", "abort", "network_error", "insufficient_system_resource", "server_timeout"),
            *("schema_enforcement_failed", "malformed_function_call", "malformed_response"),
            *("unexpected_tool_call", "too_many_tool_calls", "no_image", "image_other", "other"),
            "steered",
        ],
        Fault.TRANSIENT,
    ),
    **dict.fromkeys(
        [
            *("max_messages", "reasoning_deadline_exceeded"),
            *("missing_thought_signature", "pup_limited_disabled"),
        ],
        Fault.PERMANENT,
    ),
}


def finished(
    reply: Reply, reason: str | None, explanation: str | None = None, unknown: Finish = Finish.STOP
) -> Reply:
    """The reply with its `finish` set. Raises `ProviderError` if it must not be used."""
    key, words = (reason or "").lower(), ": ".join(filter(None, [reason, explanation]))
    fault = _FAULTS.get(key)
    if key in _CALLED and not (reply.tool_calls or reply.content.strip() or reply.refusal):
        fault, words = Fault.TRANSIENT, f"{words}, but made no call"
    if fault:
        kind = ModelUnavailable if key == "pup_limited_disabled" else ProviderError
        quirk = "sign_all_calls" if key == "missing_thought_signature" else None
        error = kind(f"The model stopped with {words}.", fault, quirk=quirk)
        discarded_reply(error).usage = reply.usage
        raise error
    reply.finish = Finish.REFUSED if reply.refusal else _FINISHES.get(key, unknown)
    if reply.finish is Finish.REFUSED:
        reply.refusal = reply.refusal or words
    if key in _PAUSED and not reply.tool_calls:
        reply.native = {**(reply.native or {}), "paused": True}
    return reply
