"""Scripted models. They answer at the HTTP layer, so all of an agent's own settings still run."""

from __future__ import annotations

import json
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

import httpx
from pydantic import BaseModel
from pydantic_core import to_json

from flask_solidloop.agent import Agent
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.state.starts import require_registered
from flask_solidloop.llm.chat import Call, Reply, Usage
from flask_solidloop.testing.script_wire import response_to

Answer: TypeAlias = (
    str
    | Call
    | Sequence[str | Call]
    | dict[str, Any]
    | BaseModel
    | Reply
    | httpx.Response
    | Exception
)
Scripted: TypeAlias = Answer | Callable[[dict[str, Any]], Answer]


class UnscriptedRequest(AssertionError):
    """An agent asked its model for more than the test had scripted."""


class Script(httpx.BaseTransport):
    """A scripted model, as `script()` returns it. It is also an httpx transport.

    `replies` holds the answers that are left, and `requests` the body of each request so far.
    """

    def __init__(self, *replies: Scripted) -> None:
        self.replies: deque[Scripted] = deque(replies)
        self.requests: list[dict[str, Any]] = []
        """The body of each request."""
        self.http_requests: list[httpx.Request] = []
        self._failures: list[Exception] = []
        """What went wrong in the script itself. A job swallows it, so `run_jobs` raises it."""
        self._lock = threading.Lock()
        self._call_numbers = count(1)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        body = json.loads(request.content)
        with self._lock:
            self.requests.append(body)
            self.http_requests.append(request)
            answer = self.replies.popleft() if self.replies else self._unscripted
        try:
            answer = answer(body) if callable(answer) else answer
            if not isinstance(answer, httpx.Response | Exception):
                answer = response_to(request, body, self._reply(answer, request))
        except httpx.HTTPError:
            raise
        except Exception as error:
            self._failures.append(error)
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _unscripted(self, body: dict[str, Any]) -> Answer:
        ending = json.dumps(body, ensure_ascii=False)[-300:]
        raise UnscriptedRequest(
            f"The script has no reply for request {len(self.requests)}, which ends: {ending}"
        )

    def _reply(self, answer: Answer, request: httpx.Request) -> Reply:
        if isinstance(answer, dict | BaseModel):
            answer = to_json(answer).decode()
        if not isinstance(answer, Reply):
            parts = answer if isinstance(answer, list | tuple) else [answer]
            if not all(isinstance(part, str | Call) for part in parts):
                raise TypeError(f"A scripted reply is text, a call(...) or a list, not {answer!r}.")
            answer = Reply(
                content="".join(part for part in parts if isinstance(part, str)),
                tool_calls=[part for part in parts if isinstance(part, Call)],
            )
        calls = [
            replace(each, id=each.id or f"call_{next(self._call_numbers)}")
            for each in answer.tool_calls
        ]
        written = answer.content + answer.reasoning + "".join(each.arguments for each in calls)
        estimate = Usage(prompt=len(request.content) // 4, completion=len(written) // 4 + 1)
        return replace(answer, tool_calls=calls, usage=answer.usage or estimate)


def call(name: str, /, **arguments: Any) -> Call:
    """A scripted reply that calls the tool `name` with these `arguments`."""
    if not isinstance(name, str):
        raise TypeError(f'call() takes the name of a tool, as in call("refund"), not {name!r}.')
    return Call("", name, to_json(arguments).decode())


def script(agent: type[Any], *replies: Scripted) -> Script:
    """Answer the next requests of `agent` with `replies`, in order. A second call appends.

    A reply is text, a `call(...)`, or a list of those; a dict or a Pydantic model, sent as JSON; a
    `Reply`, to set reasoning, usage or the finish; an `httpx.Response`; an exception to raise, such
    as `httpx.ConnectError`; or a function of the request's body that returns one of these.
    """
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise TypeError(f"script() takes an agent's class first, not {agent!r}.")
    runtime = current_runtime()
    require_registered(runtime, agent)
    transports = runtime.transports
    scripted = transports.get(agent.name)
    if not isinstance(scripted, Script):
        scripted = transports[agent.name] = Script()
    scripted.replies.extend(replies)
    return scripted


def raise_own_failure(script: Script) -> None:
    """Raise the oldest error of the script itself, such as a request that it had no reply for."""
    if script._failures:
        raise script._failures.pop(0)
