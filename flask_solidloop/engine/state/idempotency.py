"""Gives the model's repeat of a call with an unknown outcome the same idempotency key."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from flask_solidloop.engine.state.change import Change
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.mcp.defaults import with_schema_defaults
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.store.queries import calls
from flask_solidloop.store.queries.rows import CallRow, LoopRow

_NUMERAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?", re.ASCII)


def reuse_keys(
    change: Change, loop: LoopRow, new: list[CallRow], tools: Mapping[str, OfferedTool]
) -> None:
    """Looks among the calls of the whole family, since a parent may delegate a task again."""
    root = change.loops[loop.root_id]
    if not (new and root.has_unknown_outcomes):
        return
    earlier = calls.with_unknown_outcome(change.connection, root.id)
    root.has_unknown_outcomes = bool(earlier)
    taken = set()
    for call in (call for call in new if call.name in tools):
        same = [each for each in earlier if _repeats(call, each, tools[call.name])]
        if same:
            # Two equal calls that both ended unknown are two acts, each with a key of its own.
            first = next((each for each in same if each.idempotency_key not in taken), same[0])
            call.idempotency_key, call.outside_result = first.idempotency_key, first.outside_result
            taken.add(first.idempotency_key)


def note_outcome(change: Change, call: CallRow) -> None:
    """Call it when a call closes. An attempt with a known outcome ends the reuse of its key."""
    root = change.loops[change.loops[call.loop_id].root_id]
    if call.in_doubt:
        root.has_unknown_outcomes = True
    elif call.attempts and root.has_unknown_outcomes:
        calls.mark_outcome_known(change.connection, root.id, call.idempotency_key)


def _repeats(call: CallRow, earlier: CallRow, tool: OfferedTool) -> bool:
    """The earlier one counts both as the model wrote it and as a person edited it."""

    def meaning(arguments: dict[str, Any] | None) -> Any:
        return _normalised(with_schema_defaults(arguments or {}, tool.input_schema))

    return call.name == earlier.name and meaning(call.arguments) in (
        meaning(parse_arguments(earlier.raw_arguments)),
        meaning(earlier.arguments),
    )


def _normalised(value: Any) -> Any:
    """Makes `10`, `10.0` and `"10.00"` equal, and a field that is null equal to a missing one."""
    if isinstance(value, dict):
        return {key: _normalised(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_normalised(item) for item in value]
    is_number = isinstance(value, float) or _NUMERAL.fullmatch(str(value))
    return Decimal(str(value)) if is_number else value
