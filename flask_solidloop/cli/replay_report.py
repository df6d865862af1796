"""How the results of a replay are written in a terminal."""

from collections.abc import Iterator, Sequence
from textwrap import indent

from flask_solidloop.cli.checks.finding import counted
from flask_solidloop.cli.terminal import escape_controls
from flask_solidloop.engine.api.replay.comparison import ModelTurn, Spend
from flask_solidloop.engine.api.replay.loop_replay import Replay

LONGEST_TEXT = 2000
"""Characters. `--json` has the whole text."""


def of_loop(report: Replay) -> str:
    name = f"Loop {report.loop_id}" + (f" ({report.agent})" if report.agent else "")
    if report.error:
        lines = [f"{name}: not replayed.", indent(report.error, "  ")]
    elif departure := report.departure:
        lines = [f"{name}: {departure.kind} in turn {departure.turn} of {report.turns}."]
        lines += [*_turn("stored", departure.stored), *_turn("replay", departure.new)]
    else:
        lines = [f"{name}: the same in {counted(report.turns, 'turn')}."]
    lines += [f"  {note}" for note in report.notes]
    lines += _side_by_side(report.stored, report.new) if report.compared else []
    return escape_controls("\n".join(lines)) + "\n"


def summary(reports: Sequence[Replay]) -> str:
    departed = sum(bool(report.departure) for report in reports)
    same = sum(not (report.departure or report.error) for report in reports)
    lines = [f"{counted(len(reports), 'loop')}: {same:,} the same, {departed:,} departed."]
    if len(reports) > 1:
        stored = sum((report.stored for report in reports), Spend())
        lines += _side_by_side(stored, sum((report.new for report in reports), Spend()))
    return "\n".join(lines)


def _turn(side: str, turn: ModelTurn) -> Iterator[str]:
    said = [f"calls {call.name} {call.arguments}" for call in turn.calls]
    verb = "answers" if turn.is_whole else "refuses, or is cut off"
    for text in said or [f"{verb}: {turn.text}"]:
        cut = text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
        yield f"  {side}  {indent(cut, ' ' * 10).lstrip()}"


def _side_by_side(stored: Spend, new: Spend) -> Iterator[str]:
    yield f"  {'':6}{'tokens in':>12}{'tokens out':>12}{'cost':>12}"
    for side, spend in ("stored", stored), ("replay", new):
        cost = "unknown" if spend.cost is None else f"${spend.cost:,.4f}"
        yield f"  {side}{spend.tokens_prompt:>12,}{spend.tokens_completion:>12,}{cost:>12}"
