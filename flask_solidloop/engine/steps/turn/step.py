"""One model turn, from its claim to its commit."""

import math
import time
from copy import copy
from dataclasses import replace

from flask_solidloop.agent import overrides, subject_is_deleted
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.agent_settings import TurnSettings
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.steps.base import ClaimLost, Step
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.turn import checks, decide
from flask_solidloop.engine.steps.turn.admission import Admission
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.engine.steps.turn.layers import TurnLayers
from flask_solidloop.engine.steps.turn.outcome import (
    Failed,
    HandedBack,
    Paused,
    Replied,
    Retry,
    TurnOutcome,
    apply_outcome,
)
from flask_solidloop.errors import Pause, Postpone
from flask_solidloop.middleware.stack import holds_text
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store.queries import charges, history
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_transient


class TurnStep(Step[LoopRow, TurnOutcome]):
    turn: Turn | None = None
    _layers: TurnLayers | None = None

    def prepare(self) -> None:
        self.history, self.draft = replace(self.claim.history), Draft(self.loop)
        self._mcp_log = McpLog(self.loop.id)

    def work(self) -> TurnOutcome:
        entries = self.history.entries
        if not any(entry.parts for entry in entries):
            return self._take_turn()
        self.deadline = math.inf  # Its time counts from the end of its wait.
        size = sum(sum(entry.file_sizes) for entry in entries)
        with self.runtime.file_semaphore.hold(self, size):
            self.started = time.monotonic()
            self.deadline = self.started + self.default_timeout
            if self.cancelled:
                raise ClaimLost
            self._load_files()
            return self._take_turn()

    def _load_files(self) -> None:
        """Put the files into the history. Only those that are not cached are read."""
        parts = history.file_parts(self.history.entries)
        cached = self.runtime.history_cache.files_of(self.loop.id)
        files = {key: cached[key] for key in parts if key in cached}
        if unread := {key: part for key, part in parts.items() if key not in files}:
            with self.semaphore.slot(), self.runtime.engine.connect() as connection:
                files |= history.read_files(connection, self.loop.id, unread)
        self.history.files = files
        self.history.entries = history.with_files(self.history.entries, files)

    def _take_turn(self) -> TurnOutcome:
        if subject_is_deleted(self.agent):
            return Failed(Reason.SUBJECT_DELETED, failures.SUBJECT_DELETED)
        loop, draft, settings = self.loop, self.draft, TurnSettings.of(self.agent)
        self.deadline = self.started + settings.max_duration
        attempt = decide.Attempt(
            settings, loop.failures, loop.invalid_answers, loop.quirks, loop.outage_since
        )
        agent_class = type(self.agent)
        if overrides(agent_class, "check_input") and (refused := checks.check_input(self, attempt)):
            return refused
        admission = Admission(self, attempt, draft)

        stack = copy(self.runtime.llm_middlewares)
        self.agent.configure_llm_middlewares(stack)
        checks_output = overrides(agent_class, "check_output")
        if checks_output or holds_text(stack):
            draft.hold_text()
        self._layers = layers = TurnLayers(
            self, stack, attempt, admission, self.history, draft, self._mcp_log
        )
        provider = settings.provider_after(loop.failures)
        self.turn = turn = Turn(self.agent, provider)
        reply = layers.run(turn)
        if attempt.cut is not None and attempt.model_text is None:
            # A layer answered the request for a summary, so the turn goes ahead without one.
            attempt.may_compact, attempt.cut = False, None
            self.turn = turn = Turn(self.agent, provider)
            reply = layers.run(turn)

        if not draft.was_sent and reply.usage:
            draft.charge(turn.provider, reply.usage, reply.model)
        reply.model = reply.model or turn.provider.model
        outcome = decide.after_reply(attempt, turn.request, reply)
        if checks_output and isinstance(outcome, Replied):
            return checks.check_output(self, attempt, outcome)
        return outcome

    def apply(self, change: Change, row: LoopRow, outcome: TurnOutcome) -> None:
        if self.preempted and isinstance(outcome, Failed):
            # Its own thread is still writing the draft, and stores that when it ends.
            transitions.fail(change, row, outcome.reason, outcome.why)
        else:
            apply_outcome(change, row, outcome, self.draft, self.history.sessions)

    def record(self, change: Change, loop: LoopRow, *, late: bool) -> None:
        self._mcp_log.write(change.writes)
        request = self.draft.log(change, loop, self.history)
        self.draft.bill(change, loop)
        if late:
            self.draft.store_text(change)
        else:
            cached = replace(self.history, entries=self.claim.history.entries, last_request=request)
            self.runtime.history_cache.put(loop.id, cached)

    @property
    def has_charges(self) -> bool:
        return bool(self.draft.for_ledger)

    def is_recorded(self, change: Change) -> bool:
        return charges.exist_for(change.connection, self.draft.id)

    def record_without_loop(self, change: Change) -> None:
        charges.append(change.writes, self.loop, self.draft.id, self.draft.for_ledger)

    def after_error(self, error: BaseException) -> TurnOutcome:
        if isinstance(error, Postpone):
            return Retry(f"It was {error}.", error.seconds)
        if isinstance(error, Pause):
            return Paused(Reason.MIDDLEWARE, error.why)
        why = failures.describe(error)
        if is_transient(error):
            logger.warning("The turn is tried again: %s", error.__cause__ or error)
            # Another database of the host's may be down for good, so lost replies are counted.
            reclaims = self.loop.reclaims + self.draft.was_sent
            if reclaims < self.runtime.settings.max_reclaims:
                return Retry(why, delay=1, reclaims=reclaims)
            return Failed(Reason.EXCEPTION, why)
        if not self.cancelled:
            logger.error("The turn failed", exc_info=error)
        self.draft.reply = None  # It may be what the commit refused.
        return Failed(failures.reason_for(error), why)

    def after_timeout(self) -> TurnOutcome:
        why = f"The turn took over {self.deadline - self.started:g} s, the agent's max_duration."
        return Failed(Reason.MAX_DURATION, why)

    def after_shutdown(self) -> TurnOutcome:
        return HandedBack()

    def cancel(self) -> None:
        super().cancel()
        if self._layers and self._layers.exchange:
            self._layers.exchange.abort()

    def release(self) -> None:
        super().release()
        self._layers = None
