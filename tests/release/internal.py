"""Names on public classes that have no underscore, and are the engine's own all the same."""

_MAPPED = {"metadata", "registry", "type_annotation_map"}
_WORK = {"claim", "due_at", "job_id", "lease_until", "failures", "not_before", "reclaims"}

INTERNAL = {
    "Loop": {
        *_MAPPED,
        *_WORK,
        *("ancestors", "answer_id", "briefed_at", "budget", "checkpoint_id", "draft_id"),
        *("history_from", "last_request_id", "message_due_at", "misfits", "needs_turn"),
        *("next_position", "open_calls", "overflow_tokens", "quirks", "recent_steps", "revision"),
        *("spent_cost", "spent_seconds", "spent_tokens", "system_prompt", "trace_parent"),
        *("unknown_since", "unpriced"),
    },
    "Message": _MAPPED | {"native", "parts"},
    "ToolCall": _MAPPED | _WORK | {"expires_at", "in_doubt", "sequential", "settlement"},
    "Event": _MAPPED | {"base_id", "kept_head", "kept_tail", "request_change", "response_body"},
    "McpSession": _MAPPED | {"era"},
    "McpTool": _MAPPED,
    "McpInboundSession": _MAPPED | {"digest"},
    # Users are handed these, and do not make them.
    "Stack": {"__init__"},
    "ToolRun": {"__init__"},
    "Turn": {"__init__"},
}
