"""The stdio transport. A loop's session is a child of the worker that started it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.child import Child
from flask_solidloop.mcp.child_pool import PooledChild, children
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.server_errors import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.mcp.transport import Channel, Exchange, SessionState
from flask_solidloop.redaction import Redactor

# What a program needs to start. The rest of our environment holds the app's secrets.
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_PROBE_SECONDS = 5.0
_PING_SECONDS = 0.5
_POLL_SECONDS = 0.25


class StdioChannel(Channel):
    """A session's id is `<key>.<child id>`. The key finds the loop's child in any process."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        initialize_params: Json | None,
        timeout: float,
        ctx: CallContext,
    ) -> None:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._launch = command, inherited | {**env}, cwd
        words = [part for word in command for part in word.split("=", 1)]
        flags = [{name: value} for name, value in pairwise(words)]
        passwords = [{"password": _password(value)} for value in [*env.values(), *words]]
        settings = [initialize_params, env, flags, passwords]
        self.redactor = Redactor("", {}, settings=settings)
        # A program that dies may print its whole environment.
        self._stderr_redactor = Redactor("", {}, *env.values(), settings=settings)
        self._timeout = timeout
        self._ctx = ctx
        self._child: Child | None = None
        self._pooled: PooledChild | None = None

    def session(
        self, state: SessionState | None, open_session: Callable[[], SessionState]
    ) -> SessionState:
        if state and self._pooled:
            return state
        self.close()
        key, _, child_id = ((state and state.session_id) or _new_key()).partition(".")
        with children.lock_of(key):
            if state and (pooled := children.acquire(key, self._launch)):
                self._pooled, self._child = pooled, pooled.child
                # Until something is written, the loop's child in any worker is as good as another.
                if pooled.child.id == child_id or not state.has_writes:
                    return replace(state, session_id=f"{key}.{pooled.child.id}")
                self.close()
            # After a loss, no child with a part of the old writes may be found again.
            key = _new_key() if state and state.has_writes else key
            opened = open_session()
            assert self._child is not None
            self._pooled = PooledChild(self._child, self._launch)
            children.add(key, self._pooled)
            return replace(opened, session_id=f"{key}.{self._child.id}")

    def send(self, exchange: Exchange) -> Any:
        message = exchange.message
        child = self._child = self._child or self._spawn()
        if "id" not in message:
            child.send(message)
            return None
        if self._pooled and message["method"] == "tools/call":
            self._pooled.has_served_a_call = True
        # Some legacy servers meet the probe with silence or an exit, in place of an error.
        probing = message["method"] == "server/discover"
        seconds = min(self._timeout / 2, _PROBE_SECONDS) if probing else self._timeout
        pending, deadline = child.request(message, exchange.listener), time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not self._ctx.cancelled:
            if wait([pending], min(left, _POLL_SECONDS)).done:
                break
        if pending.cancel():
            self._cancel(child, message)
            if self._ctx.cancelled:
                raise McpInterrupted("The call was cancelled.")
            raise (McpError if probing else McpTimeout)(f"It did not answer within {seconds:g} s.")
        try:
            reply, exchange.record.response = pending.result()
        except EOFError:
            self.close()
            stderr = self._stderr_redactor.text(child.stderr.decode(errors="replace"))[-1000:]
            text = f"It exited before it answered. {stderr.strip()}".strip()
            raise (McpError if probing else McpInterrupted)(text) from None
        return reply

    def close(self) -> None:
        if self._pooled:
            children.release(self._pooled)
        elif self._child:
            self._child.end()
        self._pooled = self._child = None

    def _cancel(self, child: Child, message: Json) -> None:
        """Cancel a request. End a server that stays stuck in it, which would block the next."""
        if self._pooled:  # The handshake is not to be cancelled.
            child.send(protocol.notification("notifications/cancelled", requestId=message["id"]))
            pong = child.request(protocol.request("ping", {}))  # An error will do as well.
            if not wait([pong], _PING_SECONDS).done:
                child.close_input()

    def _spawn(self) -> Child:
        try:
            return Child(*self._launch)
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            raise ConfigurationError(
                f"The MCP server {self._launch[0][0]!r} cannot start: {error}. "
                "Install it on every worker, or correct the StdioServer's command and cwd."
            ) from None
        except OSError as error:
            raise McpUnavailable(f"It cannot start: {error}") from None


def _new_key() -> str:
    return os.urandom(12).hex()


def _password(value: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(value).password
    return None
