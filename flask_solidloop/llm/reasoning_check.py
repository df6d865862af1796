"""Finds out whether a model really receives its earlier reasoning, by asking it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import httpx

from flask_solidloop.llm.chat import Call, ChatMessage, ModelRequest, Reply, ToolSpec
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import Fault, ProviderError
from flask_solidloop.llm.responses_switch import is_switch_quirk

# The test runs across a tool call, since many templates drop reasoning once the user speaks.
_TOOL = ToolSpec("checkpoint", "Call this before you answer.", {"type": "object", "properties": {}})
_TASK = (
    "Work out how many primes lie between 100 and 130, but do not say it yet. "
    "Call the checkpoint tool, then do what its result says."
)
_ASK_BACK = "If your reasoning so far names a code word, reply with it. If not, reply NONE."
_SIGNED = re.compile(r'"(signature|thought_?signature|encrypted_content|data)": "[^"]', re.I)


@dataclass(frozen=True)
class CheckResult:
    received: bool | None
    """`None` when it cannot be told."""
    evidence: str


def ask(
    provider: Provider,
    request: ModelRequest,
    transport: httpx.BaseTransport | None = None,
    on_refusal: Callable[[ProviderError], object] = lambda error: None,
) -> Reply:
    """Get one reply outside any loop, retrying with each quirk that a refusal suggests."""
    while True:
        try:
            with closing(Exchange(provider, request, transport)) as exchange:
                exchange.open()
                return exchange.read()
        except ProviderError as error:
            if error.quirk is None or error.quirk in request.quirks:
                raise
            on_refusal(error)
            request.quirks |= {error.quirk}


class ReasoningCheck:
    """Takes one real turn from the model, then replays it under any strategies."""

    def __init__(self, provider: Provider, transport: httpx.BaseTransport | None = None) -> None:
        self._provider = provider
        self._transport = transport
        self._refusal = ""
        """The words of the last refusal that a retry got past."""
        self._switch: frozenset[str] = frozenset()
        """The quirk that sends requests to the Responses API, once the model has asked for that."""
        self.turn = self._ask([ChatMessage("user", _TASK)], None)
        self.is_signed = _SIGNED.search(json.dumps(self.turn.native)) is not None

    def alternatives(self, tried: list[str] | None) -> list[list[str]]:
        """Other strategies that could work here, the cheapest first."""
        is_chat = self._provider.dialect.name == "openai" and not self._switch
        keys = ["reasoning_content", "reasoning"] if is_chat else []
        candidates = [[strategy] for strategy in ("echo", *keys, "xml")]
        return [each for each in candidates if each != (["echo"] if tried is None else tried)]

    def test(self, strategies: list[str] | None) -> CheckResult:
        word = f"plum-{secrets.randbelow(9000) + 1000}"
        history = self._history(word)
        try:
            reply = self._ask(history, strategies)
        except ProviderError as error:
            if error.fault is not Fault.PERMANENT:
                raise
            return CheckResult(False, f"The provider refused it. {error}")
        if not reply.meta["reasoning_carried"]["messages"]:
            if self.turn.reasoning or self.is_signed:
                return CheckResult(False, f"None was sent. {self._refusal}".strip())
            return CheckResult(
                None, "The model did not reason. Turn that on in the provider's params."
            )
        if word in f"{reply.content} {reply.reasoning}".lower():
            return CheckResult(
                True, f"The model repeated {word!r}, planted in its earlier reasoning."
            )
        return self._compare_token_counts(history, reply)

    def _compare_token_counts(self, history: list[ChatMessage], reply: Reply) -> CheckResult:
        """Compare the prompt's size with and without reasoning, if no code word came back."""
        sent = "The signed turn was accepted" if self.is_signed else "The secret did not come back"
        try:
            bare = self._ask(history, [])
        except ProviderError as error:
            if error.fault is not Fault.PERMANENT:
                raise
            return CheckResult(True, f"{sent}. Without its reasoning the turn is refused: {error}")
        if not (reply.usage and bare.usage):
            return CheckResult(None if self.is_signed else False, f"{sent}. No usage was reported.")
        if (more := reply.usage.prompt - bare.usage.prompt) > 0:
            return CheckResult(True, f"{sent}. With it the prompt is {more} tokens longer.")
        return CheckResult(
            None if self.is_signed else False, f"{sent}. It adds no token to the prompt."
        )

    def _history(self, word: str) -> list[ChatMessage]:
        turn, native = self.turn, self.turn.native
        reasoning = f"{turn.reasoning}\nThe code word is {word}.".lstrip()
        if turn.reasoning and not self.is_signed:
            real, planted = json.dumps(turn.reasoning), json.dumps(reasoning)
            native = json.loads(json.dumps(native).replace(real, planted))
        # A signature covers the turn as it was. Any other turn can be given the call it forgot.
        calls = tuple(turn.tool_calls) or (
            () if self.is_signed else (Call("probe0001", _TOOL.name),)
        )
        answers = [ChatMessage("tool", _ASK_BACK, answers=call) for call in calls]
        return [
            ChatMessage("user", _TASK),
            ChatMessage("assistant", turn.content, reasoning, calls, native),
            *(answers or [ChatMessage("user", _ASK_BACK)]),
        ]

    def _ask(self, messages: list[ChatMessage], strategies: list[str] | None) -> Reply:
        provider, self._refusal = self._provider, ""
        request = ModelRequest(
            messages=messages,
            tools=[_TOOL],
            params=provider.params,
            headers=provider.headers,
            reasoning_strategies=strategies,
            quirks=self._switch,
        )
        return ask(provider, request, self._transport, self._note)

    def _note(self, refusal: ProviderError) -> None:
        if refusal.quirk and is_switch_quirk(refusal.quirk):
            self._switch |= {refusal.quirk}
        else:
            self._refusal = f"The first try was refused. {refusal}"
