"""One run of `on_finished` or `on_approval_needed`, after the commit that owed it."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.base import Outcome, Step
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.queries import callbacks, loops
from flask_solidloop.store.queries.callbacks import CallbackRow

logger = logging.getLogger("flask_solidloop")

MAX_ATTEMPTS = 12


class HookStep(Step[CallbackRow]):
    _has_written = False

    def work(self) -> Outcome[CallbackRow]:
        if self.row.tool_call_id is None:
            self.agent.on_finished()
        elif call := self.session.get(ToolCall, self.row.tool_call_id):
            self.agent.on_approval_needed(call)
        self._has_written = has_written(self.session)
        if self._has_written:
            self.runtime.restore_role(connection := self.session.connection())
            if loops.standing(connection, self.loop.id) is None:
                self.session.commit()  # It has deleted the loop, and so the row with its claim.
        return _done

    def holding(self) -> AbstractContextManager[object]:
        return nullcontext()  # It is no step of the loop, so its controls apply at once.

    def after(self, error: BaseException) -> Outcome[CallbackRow]:
        logger.error("%s raised", self.row.hook, exc_info=error)
        self._has_written = False
        return partial(try_again, why=failures.describe(error))

    def after_rollback(
        self, outcome: Outcome[CallbackRow], error: Exception
    ) -> Outcome[CallbackRow]:
        return self.hand_back if self._has_written else outcome

    def find(self, change: Change) -> CallbackRow | None:
        return change.callback(self.row.id)

    def overrun(self, change: Change, row: CallbackRow) -> None:
        try_again(change, row, f"It took over {self.allowed_seconds:g} s.")

    def hand_back(self, change: Change, row: CallbackRow) -> None:
        row.unclaim()
        change.ring(row, change.now)


def try_again(change: Change, row: CallbackRow, why: str) -> None:
    """After the last attempt the row stays, with its error, for people to see."""
    row.unclaim()
    row.attempts += 1
    row.error = transitions.error_text(why)
    if row.attempts < MAX_ATTEMPTS:
        change.ring(row, change.after(2**row.attempts))
    else:
        logger.error("%s is given up after %s attempts", row.hook, row.attempts)


def _done(change: Change, row: CallbackRow) -> None:
    callbacks.delete(change.connection, row.id)
