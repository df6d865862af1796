"""What a turn has produced so far: its text, its exchanges, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from flask_solidloop.content import Attachment, storable, storable_json
from flask_solidloop.engine.state import transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.llm.chat import Reply, Usage
from flask_solidloop.llm.provider import Provider
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.queries import events, live, messages
from flask_solidloop.store.queries.events import StoredRequest
from flask_solidloop.store.queries.loops import LoopRow
from flask_solidloop.store.states import EventKind, MessageStatus


@dataclass(slots=True)
class _Text:
    pieces: list[str]
    shown: int = 0
    shown_length: int = 0
    offered: tuple[int, int] = (0, 0)


class Draft:
    """It becomes the hidden message that the turn's claim opened."""

    def __init__(self, loop: LoopRow) -> None:
        assert loop.draft_id is not None
        self.id, self.loop_id = loop.draft_id, loop.id
        self.exchanges: list[tuple[str, WireRecord]] = []
        """Those to log, each with its model."""
        self.was_sent = False
        self.is_held = False
        """Only the admin sees its text before the commit."""
        self.seconds = 0.0
        self._texts = {"content": _Text([]), "reasoning": _Text([])}
        self._charges: list[tuple[Usage, Decimal | None]] = []
        self._estimate = transitions.Spending(0)

    def write(self, kind: str, text: str) -> None:
        self._texts[kind].pieces.append(text)

    def text(self, kind: str) -> str:
        return "".join(self._texts[kind].pieces)

    def unshown(self) -> list[live.Chunk]:
        """What viewers have not got. The broadcast's thread asks, while the turn's writes on."""
        chunks = []
        for kind, text in self._texts.items():
            if fresh := text.pieces[text.shown :]:
                label = live.HELD + kind if self.is_held else kind
                chunks.append(live.Chunk(self.id, label, text.shown_length, "".join(fresh)))
                text.offered = text.shown + len(fresh), text.shown_length + len(chunks[-1].text)
        return chunks

    def mark_shown(self) -> None:
        for text in self._texts.values():
            text.shown, text.shown_length = text.offered

    def charge(self, provider: Provider, usage: Usage | None, model: str | None = None) -> None:
        self._charges.append((usage or Usage(), provider.cost(usage, model)))

    def charge_estimate(self, provider: Provider, usage: Usage) -> None:
        """For a reply that came without its usage. It counts against budgets alone."""
        tokens = self._estimate.tokens + usage.prompt + usage.completion
        cost = self._estimate.cost + (provider.cost(usage) or 0)
        self._estimate = transitions.Spending(0, tokens, cost)

    def log(
        self,
        change: Change,
        loop: LoopRow,
        base: StoredRequest | None,
        stored: Sequence[Attachment],
    ) -> StoredRequest | None:
        """Returns the request that the next one is to be stored as a difference from."""
        if base and base.event_id != loop.last_request_id:
            base = None  # It may have been pruned.
        for model, record in self.exchanges:
            base = events.log(
                change.connection,
                EventKind.MODEL,
                record,
                label=model,
                base=base,
                stored=stored,
                loop_id=loop.id,
                message_id=self.id,
            )
            loop.last_request_id = base.event_id
        return base

    def bill(self, change: Change, loop: LoopRow) -> None:
        meter, estimate = self._meter(), self._estimate
        loop.tokens_prompt += meter["tokens_prompt"]
        loop.tokens_completion += meter["tokens_completion"]
        loop.tokens_cached += meter["tokens_cached"]
        loop.tokens_cache_write += meter["tokens_cache_write"]
        loop.model_seconds += self.seconds
        if self._charges:
            loop.unpriced |= meter["cost"] is None
            loop.cost = None if loop.unpriced else (loop.cost or 0) + meter["cost"]
        tokens = meter["tokens_prompt"] + meter["tokens_completion"] + estimate.tokens
        cost = (meter["cost"] or 0) + estimate.cost
        transitions.spend(change, loop, transitions.Spending(self.seconds, tokens, cost))

    def complete(
        self, change: Change, reply: Reply, *, is_checkpoint: bool = False, output: object = None
    ) -> None:
        state = {
            "output": storable_json(output),
            "hidden": is_checkpoint,
            "is_checkpoint": is_checkpoint,
        }
        columns = self._columns(reply) | state | {"native": storable_json(reply.native)}
        messages.update(change.connection, self.id, status=MessageStatus.COMPLETED, **columns)

    def fail(self, change: Change, reply: Reply | None, why: str | None = None) -> None:
        """Keeps it for people to read. Without `why`, the reason that it has already stays."""
        if not self.was_sent and reply is None and why:
            return messages.discard(change.connection, self.id)
        columns = self._columns(reply or Reply(self.text("content"), self.text("reasoning")))
        if why:
            columns |= {"status": MessageStatus.FAILED, "error": transitions.error_text(why)}
        return messages.update(change.connection, self.id, **columns)

    def _columns(self, reply: Reply) -> dict[str, Any]:
        return self._meter() | {
            "text": storable(reply.content),
            "reasoning": storable(reply.reasoning),
            "model": reply.model and storable(reply.model),
            "ttft": reply.ttft,
            "tps": reply.tps,
            "duration": self.seconds,
            "meta": storable_json(reply.meta),
        }

    def _meter(self) -> dict[str, Any]:
        usages = [usage for usage, _ in self._charges]
        costs = [cost for _, cost in self._charges if cost is not None]
        return {
            "tokens_prompt": sum(usage.prompt for usage in usages),
            "tokens_completion": sum(usage.completion for usage in usages),
            "tokens_cached": sum(usage.cached for usage in usages),
            "tokens_cache_write": sum(usage.cache_write for usage in usages),
            "cost": sum(costs) if costs and len(costs) == len(usages) else None,
        }
