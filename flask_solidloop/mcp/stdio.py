"""The stdio transport. The next call may run on another machine, so each starts its own child."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.child import Child
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.faults import McpError, McpInterrupted, McpTimeout, McpUnavailable
from flask_solidloop.mcp.transport import Channel, Exchange, answer_to, is_reply_to
from flask_solidloop.redaction import Redactor, credentials_in

# What a program needs to start. The rest of our environment holds the app's secrets.
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_PROBE_SECONDS = 5.0
_POLL_SECONDS = 0.25


class StdioChannel(Channel):
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cwd: str | None,
        secrets: list[str],
        timeout: float,
        ctx: CallContext,
    ) -> None:
        self._command = command
        self._env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {**env}
        self._cwd = cwd
        found = [*secrets, *_flagged(command), *map(_password, [*env.values(), *command])]
        self._redactor = Redactor("", env, *found)
        # A program that dies may print its whole environment.
        self._stderr_redactor = Redactor("", {}, *found, *env.values())
        self._timeout = timeout
        self._ctx = ctx
        self._child: Child | None = None
        self.needs_handshake = True

    def send(self, exchange: Exchange) -> Any:
        message, record = exchange.message, exchange.record
        line, record.request = record.request, self._redactor.body(record.request)
        child = self._child = self._child or self._spawn()
        self.needs_handshake = False
        child.write_line(line)
        if "id" not in message:
            return None
        # Some legacy servers meet the probe with silence or an exit, in place of an error.
        probing = message["method"] == "server/discover"
        seconds = min(self._timeout / 2, _PROBE_SECONDS) if probing else self._timeout
        try:
            reply = self._await_reply(child, exchange, time.monotonic() + seconds)
        except EOFError:
            self.close()
            last_words = self._stderr_redactor.text(child.stderr.decode(errors="replace"))[-1000:]
            text = f"It exited before it answered. {last_words.strip()}".strip()
            raise (McpError if probing else McpInterrupted)(text) from None
        if reply is None:
            raise (McpError if probing else McpTimeout)(f"It did not answer within {seconds:g} s.")
        return reply

    def close(self) -> None:
        if self._child is not None:
            self._child.end()
        self._child, self.needs_handshake = None, True

    def _spawn(self) -> Child:
        try:
            return Child(self._command, self._env, self._cwd)
        except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
            raise ConfigurationError(
                f"The MCP server {self._command[0]!r} cannot start: {error}. "
                "Install it on every worker, or mend the StdioServer's command and cwd."
            ) from None
        except OSError as error:
            raise McpUnavailable(f"It cannot start: {error}") from None

    def _await_reply(self, child: Child, exchange: Exchange, deadline: float) -> Any:
        while (left := deadline - time.monotonic()) > 0:
            line = child.read_line(min(left, _POLL_SECONDS))
            if line is None:
                if self._ctx.cancelled:
                    raise McpInterrupted("The call was cancelled.")
                continue
            line = self._redactor.body(line)
            received = protocol.decode(line)  # None for a banner or a stray print()
            if is_reply_to(exchange.message, received):
                exchange.record.response = line
                return received
            if protocol.is_request(received) and "id" in received:
                child.write_line(protocol.encode(answer_to(received)))
        return None


def _flagged(command: Sequence[str]) -> Iterator[str]:
    """The values of `--api-key VALUE`, `--token=VALUE` and `TOKEN=VALUE`."""
    words = [part for word in command for part in word.split("=", 1)]
    return credentials_in([{name: value} for name, value in pairwise(words)])


def _password(value: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(value).password
    return None
