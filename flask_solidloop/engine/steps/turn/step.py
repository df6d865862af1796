"""One model turn, from its claim to its commit."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial

from flask_solidloop.content import Attachment, attachments_of
from flask_solidloop.engine.runtime import failures
from flask_solidloop.engine.runtime.agent_settings import TurnSettings
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change, Claim
from flask_solidloop.engine.steps.base import Outcome, Step
from flask_solidloop.engine.steps.mcp_log import McpLog
from flask_solidloop.engine.steps.shift import Shift
from flask_solidloop.engine.steps.turn import admission, decide
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.engine.steps.turn.request_plan import RequestPlan
from flask_solidloop.errors import ConfigurationError, Pause, Postpone
from flask_solidloop.limits import Budget
from flask_solidloop.llm.chat import Reply
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.middleware.stack import Stack
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import Reason
from flask_solidloop.store.transactions import is_transient

logger = logging.getLogger("flask_solidloop")


class TurnStep(Step[LoopRow]):
    def __init__(self, shift: Shift, claim: Claim) -> None:
        super().__init__(shift, claim)
        self.memory = replace(claim.memory)
        self.draft = Draft(self.loop)
        self.mcp_log = McpLog(self.loop.id)
        self.turn: Turn | None = None
        self.exchange: Exchange | None = None
        self.plan: RequestPlan | None = None
        self.may_compact = True
        self.budgets: list[Budget] = []
        """The loop's own and its ancestors'."""
        self.model_text: str | None = None
        """What the model wrote, before any layer changed it. `None` if it was not asked."""

    def work(self) -> Outcome[LoopRow]:
        if failures.subject_is_gone(self.agent):
            return self.failing(Reason.SUBJECT_DELETED, failures.SUBJECT_IS_GONE)
        self.settings = settings = TurnSettings.of(self.agent)
        self.deadline = self.started + settings.max_duration
        provider = settings.provider_after(self.loop.failures)
        self.turn = Turn(self, provider)
        if exhausted := admission.exhausted(self, provider):
            return self.ending(exhausted.why, exhausted.pause)

        stack = self.runtime.llm_middlewares._copy()
        self.agent.configure_llm_middlewares(stack)
        self.is_customised = not stack._is_built_in
        self.draft.is_held = stack._holds_text
        reply = self._run_layers(stack, self.turn)
        if self.cut is not None and self.model_text is None:
            # A layer answered the request for a summary, so the turn goes ahead without one.
            self.may_compact, self.plan, self.turn = False, None, Turn(self, provider)
            reply = self._run_layers(stack, self.turn)
        if not self.draft.was_sent and reply.usage:
            self.draft.charge(self.turn.provider, reply.usage, reply.model)
        return decide.of_reply(self, self.turn, reply)

    def _run_layers(self, stack: Stack[Turn], turn: Turn) -> Reply:
        try:
            stack._run(turn)
        finally:
            self.draft.seconds = self.elapsed
            if self.exchange:
                self.exchange.close()
        if not isinstance(turn.reply, Reply):
            raise ConfigurationError(
                "The turn has no reply. A middleware calls call_next(turn), or sets turn.reply to "
                "a Reply."
            )
        if not {"response_parsing", "network_calling"} <= set(stack):
            self.model_text = turn.reply.content  # The host has put its own client in their place.
        return turn.reply

    def after(self, error: BaseException) -> Outcome[LoopRow]:
        if isinstance(error, Postpone):
            return self.ending(f"It was {error}.", partial(decide.wait, seconds=error.seconds))
        if isinstance(error, Pause):
            pause = partial(transitions.pause, reason=Reason.MIDDLEWARE, why=error.why)
            return self.ending(error.why, pause)
        if is_transient(error):
            logger.warning("The turn is tried again: %s", error.__cause__ or error)
            return decide.of_outage(self, failures.describe(error))
        if not self.cancelled:
            logger.error("The turn failed", exc_info=error)
        if self.turn:
            self.turn.reply = None  # It may be what the commit refused.
        return self.failing(failures.reason_for(error), failures.describe(error))

    def ending(self, why: str, then: Outcome[LoopRow]) -> Outcome[LoopRow]:
        """An outcome in which the history stays as it was."""

        def outcome(change: Change, loop: LoopRow) -> None:
            self.draft.fail(change, self.reply, why)
            then(change, loop)

        return outcome

    def failing(self, reason: Reason, why: str) -> Outcome[LoopRow]:
        return self.ending(why, partial(transitions.fail, reason=reason, why=why))

    def record(self, change: Change, *, late: bool) -> None:
        loop = change.loops[self.loop.id]
        self.mcp_log.write(change.connection)
        request = self.draft.log(change, loop, self.memory.last_request, self._attachments())
        self.draft.bill(change, loop)
        if late:
            self.draft.fail(change, self.reply)
        else:
            loop.draft_id = None
            loop.unclaim()
            self.runtime.history_cache.keep(loop.id, replace(self.memory, last_request=request))

    def find(self, change: Change) -> LoopRow:
        return change.loops[self.loop.id]

    def cancel(self) -> None:
        super().cancel()
        if self.exchange:
            self.exchange.abort()

    def release(self) -> None:
        super().release()
        self.turn = None

    def overrun(self, change: Change, loop: LoopRow) -> None:
        why = f"The turn took over {self.deadline - self.started:g} s, the agent's max_duration."
        transitions.fail(change, loop, Reason.MAX_DURATION, why)

    def hand_back(self, change: Change, loop: LoopRow) -> None:
        transitions.abandon_turn(change, loop, "Its worker shut down.")

    @property
    def cut(self) -> int | None:
        """In a compaction, the first position that the summary does not stand for."""
        return self.plan.cut if self.plan else None

    @property
    def estimate(self) -> int:
        """The tokens of the request."""
        return self.plan.estimate if self.plan else 0

    @property
    def reply(self) -> Reply | None:
        reply = self.turn and self.turn.reply
        return reply if isinstance(reply, Reply) else None

    def _attachments(self) -> list[Attachment]:
        mixed = [e.message.content for e in self.memory.entries if type(e.message.content) is list]
        return [part for content in mixed for part in attachments_of(content)]
