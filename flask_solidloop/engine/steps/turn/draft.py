"""The assistant message that a turn is writing: its text so far, its exchanges and their cost."""

from dataclasses import asdict
from decimal import Decimal
from itertools import takewhile
from typing import Any

from flask_solidloop.content import attachments_of, storable, storable_json
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.streaming.publisher import LiveText
from flask_solidloop.llm.chat import Reply, Usage
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider import Provider
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.models import attachments
from flask_solidloop.store.queries import charges, events, live, messages
from flask_solidloop.store.queries.batch import resolved
from flask_solidloop.store.queries.events import StoredRequest
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import EventKind, MessageStatus


class Draft:
    """Its row is the hidden message that the turn's claim added."""

    def __init__(self, loop: LoopRow) -> None:
        assert loop.draft_id is not None
        self.id, self._loop_id = loop.draft_id, loop.id
        self.texts = {kind: LiveText(loop.id, self.id, kind) for kind in ("content", "reasoning")}
        self.reply: Reply | None = None
        """What the layers ended with, to keep for people if the turn fails."""
        self.exchanges: list[tuple[str, WireRecord]] = []
        """Those to log, each with its model."""
        self.requests: list[tuple[Provider, Exchange]] = []
        """All that were begun, for the metrics."""
        self.was_sent = False
        self.seconds = 0.0
        self._charges: list[tuple[Usage, Decimal | None]] = []
        self.for_ledger: list[charges.NewCharge] = []

    def write(self, kind: str, text: str) -> None:
        self.texts[kind].pieces.append(text)

    def text(self, kind: str) -> str:
        return "".join(self.texts[kind].pieces)

    def hold_text(self) -> None:
        """Show its text only to the admin until the commit."""
        for kind, text in self.texts.items():
            text.kind = live.HELD + kind

    def charge(self, provider: Provider, usage: Usage, model: str | None = None) -> None:
        cost, billing = provider.cost(usage, model), usage.billing
        self._charges.append((usage, cost))
        is_estimate = bool(billing and billing.is_incomplete and billing.cost is None)
        name = storable(model or provider.model)
        self.for_ledger.append(charges.NewCharge(name, usage, cost, is_estimate))

    @property
    def spent(self) -> tuple[int, Decimal]:
        """Its tokens and its known cost so far."""
        tokens = sum(usage.prompt + usage.completion for usage, _ in self._charges)
        return tokens, sum((cost for _, cost in self._charges if cost), Decimal())

    def charge_estimate(self, provider: Provider, usage: Usage) -> None:
        """Charge our own count, for a reply that was cut off or came without the provider's."""
        self.charge(provider, usage)
        self.for_ledger[-1].is_estimate = True

    def log(self, change: Change, loop: LoopRow, history: LoopHistory) -> StoredRequest | None:
        """Add its exchanges to the wire log. Returns the last, to log the next one against."""
        base = history.last_request
        if base and resolved(base.event_id) != loop.last_request_id:
            base = None  # It may have been pruned.
        mixed = [e.message.content for e in history.entries if type(e.message.content) is list]
        stored = [part for content in mixed for part in attachments_of(content)]
        stored += self.reply.files if self.reply else ()
        newest = takewhile(lambda entry: entry.message.role == "tool", reversed(history.entries))
        results = [
            (e.position, e.message.content) for e in newest if type(e.message.content) is str
        ]
        cut: dict[str, Any] = {"stored": stored, "results": results[::-1]}
        links = {"loop_id": loop.id, "message_id": self.id}
        for model, record in self.exchanges:
            base = events.log(
                change.writes, EventKind.MODEL, record, links, label=model, base=base, **cut
            )
            loop.last_request_id = base.event_id
        return base

    def bill(self, change: Change, loop: LoopRow) -> None:
        """Add its tokens, cost and time to the ledger, the loop's totals and the budgets."""
        charges.append(change.writes, loop, self.id, self.for_ledger)
        totals = self._totals()
        loop.tokens_prompt += totals["tokens_prompt"]
        loop.tokens_completion += totals["tokens_completion"]
        loop.tokens_cached += totals["tokens_cached"]
        loop.tokens_cache_write += totals["tokens_cache_write"]
        loop.model_seconds += self.seconds
        if self._charges:
            loop.unpriced |= totals["cost"] is None
            loop.cost = None if loop.unpriced else (loop.cost or 0) + totals["cost"]
        transitions.spend(change, loop, self.seconds, *self.spent)

    def complete(
        self, change: Change, loop: LoopRow, reply: Reply, *, output: object = None, **flags: Any
    ) -> None:
        """End the turn, and store the reply. It enters the history unless `flags` hide it."""
        columns = self._columns(change, reply) | {"hidden": False, **flags}
        columns |= {"native": storable_json(reply.native), "output": storable_json(output)}
        messages.update(change.writes, self.id, status=MessageStatus.COMPLETED, **columns)
        loop.failures = loop.reclaims = 0
        transitions.end_turn(loop)

    def fail(self, change: Change, loop: LoopRow, why: str) -> None:
        """End the turn, and keep the draft out of the history. One that is empty is deleted."""
        if self.was_sent or self.reply:
            self.store_text(change, status=MessageStatus.FAILED, error=transitions.error_text(why))
        else:
            messages.discard(change.connection, self.id)
        transitions.end_turn(loop)

    def store_text(self, change: Change, **columns: object) -> None:
        """Store what the model has written, for people to read."""
        reply = self.reply or Reply(self.text("content"), self.text("reasoning"))
        messages.update(change.writes, self.id, **self._columns(change, reply), **columns)

    def _columns(self, change: Change, reply: Reply) -> dict[str, Any]:
        is_estimate = any(charge.is_estimate for charge in self.for_ledger)
        extras: dict[str, Any] = {"is_estimate": True} if is_estimate else {}
        if reply.files:
            content = [*filter(None, [reply.content]), *reply.files]
            extras["parts"] = attachments.save(change.connection, self._loop_id, content)
        for name, listed in (
            ("citations", reply.citations),
            ("provider_calls", reply.provider_calls),
        ):
            if listed:
                extras[name] = storable_json([asdict(each) for each in listed])
        return (
            self._totals()
            | extras
            | {
                "text": storable(reply.content),
                "reasoning": storable(reply.reasoning),
                "model": reply.model and storable(reply.model),
                "ttft": reply.ttft,
                "tps": reply.tps,
                "duration": self.seconds,
                "meta": storable_json(reply.meta),
            }
        )

    def _totals(self) -> dict[str, Any]:
        usages = [usage for usage, _ in self._charges]
        costs = [cost for _, cost in self._charges if cost is not None]
        return {
            "tokens_prompt": sum(usage.prompt for usage in usages),
            "tokens_completion": sum(usage.completion for usage in usages),
            "tokens_cached": sum(usage.cached for usage in usages),
            "tokens_cache_write": sum(usage.cache_write for usage in usages),
            "cost": sum(costs) if costs and len(costs) == len(usages) else None,
        }
