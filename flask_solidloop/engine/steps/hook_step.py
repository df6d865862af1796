"""One run of `on_finished`, `on_approval_needed` or `on_question`, after its commit."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import hooks
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.store.host_session import has_written
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.queries import callbacks, loops
from flask_solidloop.store.queries.rows import CallbackRow


@dataclass(frozen=True, slots=True)
class HookOutcome:
    """A hook that is not done runs again: later if it has an `error`, and otherwise at once."""

    is_done: bool
    error: str | None = None


class HookStep(Step[CallbackRow, HookOutcome]):
    _has_written = False

    def work(self) -> HookOutcome:
        if self.row.tool_call_id is None:
            self.agent.on_finished()
        elif call := self.session.get(ToolCall, self.row.tool_call_id):
            if self.row.hook != "on_question":
                self.agent.on_approval_needed(call)
            elif call.question:  # Or it has been answered meanwhile.
                self.agent.on_question(call)
        self._has_written = has_written(self.session)
        if self._has_written:
            self.runtime.restore_role(connection := self.session.connection())
            if loops.status_of(connection, self.loop.id) is None:
                self.session.commit()  # It has deleted the loop, and so the row with its claim.
        return HookOutcome(is_done=True)

    def apply(self, change: Change, row: CallbackRow, outcome: HookOutcome) -> None:
        if outcome.is_done:
            callbacks.delete(change.connection, row.id)
        elif outcome.error:
            hooks.retry_later(change, row, outcome.error)
        else:
            row.unclaim()
            change.schedule(row, change.now)

    def after_error(self, error: BaseException) -> HookOutcome:
        logger.error("%s raised", self.row.hook, exc_info=error)
        self._has_written = False
        return HookOutcome(is_done=False, error=failures.describe(error))

    def after_timeout(self) -> HookOutcome:
        return HookOutcome(is_done=False, error=f"It took over {self.default_timeout:g} s.")

    def after_shutdown(self) -> HookOutcome:
        return HookOutcome(is_done=False)

    def after_lost_commit(self, outcome: HookOutcome, error: Exception) -> HookOutcome:
        return HookOutcome(is_done=False) if self._has_written else outcome

    def holding_controls(self) -> AbstractContextManager[object]:
        return nullcontext()  # A control cannot cancel a hook, so it applies at once.
