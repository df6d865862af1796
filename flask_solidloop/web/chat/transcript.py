"""Reads a chat as exchanges: a customer's message, and all that the agent did up to the next."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.streaming.listener import Listener
from flask_solidloop.engine.streaming.viewer import Viewer
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.store.queries import chats, messages
from flask_solidloop.store.queries.progress import Cursor
from flask_solidloop.store.states import MessageStatus, WaitingFor
from flask_solidloop.update import Update
from flask_solidloop.web.chat import parts
from flask_solidloop.web.chat.accounts import Accounts, AwaitedAccount
from flask_solidloop.web.chat.options import ChatOptions

STEP_START = {"type": "step-start"}


def ui_id(message: Any) -> str:
    return str(message.key or f"message-{message.id}")


@dataclass(slots=True)
class Exchange:
    asked: Any
    """The user's message. `None` for what came before the first that the customer may see."""
    steps: list[list[Json]] = field(default_factory=list)
    """The parts of each reply that has any."""

    @property
    def answer_id(self) -> str:
        return f"answer-{self.asked.id if self.asked else 0}"


@dataclass(slots=True)
class Page:
    standing: Any
    exchanges: list[Exchange]
    has_earlier: bool
    account: AwaitedAccount | None

    @property
    def state(self) -> Json:
        """A client merges this into what it has, so what is over is there as null."""
        url, server = self.account or (None, None)
        return state_of(self.standing) | {"authorizationUrl": url, "authorizationServer": server}

    @property
    def open_exchange(self) -> Exchange:
        """The one that a turn in flight belongs to. Pending messages come after it."""
        delivered = (e for e in self.exchanges if not e.asked or e.asked.position is not None)
        return [Exchange(None), *delivered][-1]


class Transcript:
    """One customer's view of one chat. Its reads need no request or app context."""

    def __init__(
        self, runtime: Runtime, options: ChatOptions, loop_id: int, url: str, accounts: Accounts
    ) -> None:
        self._accounts = accounts
        self.runtime, self.options, self.loop_id, self.url = runtime, options, loop_id, url
        self._drafts: dict[tuple[int, str], list[str]] = defaultdict(list)

    def read(self, count: int, before: int | None = None) -> Page | None:
        """The last `count` exchanges before that position. `None` if the chat is deleted."""
        with Listener.of(self.runtime).read_slots, self.runtime.engine.connect() as connection:
            connection.execution_options(isolation_level="REPEATABLE READ")
            if (standing := chats.standing(connection, self.loop_id)) is None:
                return None
            asked = chats.user_messages(self.loop_id, with_hosts=self.options.shows_hosts_messages)
            position = messages.table.c.position
            pending = [] if before else connection.execute(asked.where(position.is_(None))).all()
            asked = asked.where(position < (before or standing.next_position)).limit(count + 1)
            found = connection.execute(asked).all()
            exchanges = [Exchange(each) for each in [*pending, *found[:count]][::-1]]
            if not (has_earlier := len(found) > count):
                exchanges.insert(0, Exchange(None))
            self._add_steps(connection, exchanges, before)
            is_unconnected = standing.waiting_for is WaitingFor.AUTHORIZATION
            account = self._accounts.awaited(connection, self.loop_id) if is_unconnected else None
        return Page(standing, exchanges, has_earlier, account)

    def _add_steps(
        self, connection: sa.Connection, exchanges: list[Exchange], end: int | None
    ) -> None:
        start = exchanges[0].asked.position if exchanges[0].asked else 0
        if not (replies := chats.replies(connection, self.loop_id, start, end)):
            return
        first_id, made = min(reply.id for reply in replies), defaultdict[int, list[Json]](list)
        own, names = "tools" in self.options.include, self.options.approvals
        for call in chats.calls_since(connection, self.loop_id, first_id, own=own, names=names):
            made[call.root_message_id] += parts.call_parts(call, self.options)
        starts = [(e.asked.position if e.asked else -1, e) for e in exchanges]
        for reply in replies:
            if step := parts.reply_parts(reply, self.options, self.url) + made[reply.id]:
                earlier = [e for at, e in starts if at is not None and at < reply.position]
                earlier[-1].steps.append(step)

    def viewer(self, page: Page) -> Viewer:
        """One for the live text that follows this page. Give its updates to `note`."""
        include = self.options.include & {"text", "reasoning", "progress"}
        return Viewer(self.loop_id, include, Cursor(0, max(page.standing.next_position - 1, 0)))

    def note(self, updates: Iterable[Update]) -> list[Json]:
        """Keep the text of the turn in flight. Returns the reports of progress."""
        reports = []
        for update in updates:
            if update.event in ("text", "reasoning"):
                pieces = self._drafts[update.data["message"], update.event]
                pieces[:] = [*(pieces if update.data["offset"] else ()), update.data["text"]]
            elif update.event == "progress":
                reports.append(update.data)
        return reports

    def steps_of(self, page: Page, exchange: Exchange) -> list[list[Json]]:
        """With the turn in flight."""
        draft_id = page.standing.draft_id if exchange is page.open_exchange else None
        texts = ("".join(self._drafts.get((draft_id or 0, k), ())) for k in ("reasoning", "text"))
        draft = parts.text_parts(next(texts), next(texts), "streaming")
        return [*exchange.steps, draft] if draft else exchange.steps

    def ui_messages(self, page: Page) -> Iterator[Json]:
        for exchange in page.exchanges:
            if (asked := exchange.asked) and asked.status is not MessageStatus.FAILED:
                said = [{"type": "text", "text": asked.text}] if asked.text else []
                files = parts.file_parts(asked, self.url)
                marks = {} if asked.is_from_chat else {"metadata": {"isReadOnly": True}}
                yield {"id": ui_id(asked), "role": "user", "parts": files + said, **marks}
            if steps := self.steps_of(page, exchange):
                done: Sequence[Json] = [*chain(*([STEP_START, *step] for step in steps))]
                yield {"id": exchange.answer_id, "role": "assistant", "parts": done}


def state_of(standing: Any) -> Json:
    return {"status": standing.status, "waitingFor": standing.waiting_for}
