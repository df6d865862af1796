"""A child process that is spoken to in lines, with no read or write that can block for good."""

from __future__ import annotations

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, cast

from flask_solidloop.mcp.faults import McpError
from flask_solidloop.mcp.transport import MAX_REPLY_BYTES

_STDERR_KEPT = 8192
_SECONDS_TO_EXIT = 1.0


class Child:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        pipe = subprocess.PIPE
        # A session of its own: `npx` and `uvx` start the real server as a grandchild.
        self._process = process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, start_new_session=True
        )
        self._pipes = cast("list[IO[bytes]]", [process.stdin, process.stdout, process.stderr])
        self._stdin, self._stdout, self._stderr = (pipe.fileno() for pipe in self._pipes)
        os.set_blocking(self._stdin, False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stdout, selectors.EVENT_READ)
        self._selector.register(self._stderr, selectors.EVENT_READ)
        self._unsent = bytearray()
        self._unread = bytearray()
        self._searched = 0
        self.stderr = b""
        """The end of what it has written there."""

    def write_line(self, line: bytes) -> None:
        """The line goes out while `read_line` waits."""
        if not self._unsent:
            self._selector.register(self._stdin, selectors.EVENT_WRITE)
        self._unsent += line + b"\n"
        self._write()

    def read_line(self, seconds: float) -> bytes | None:
        """The next line, or `None` if none came in time. Raises `EOFError` once it has exited."""
        deadline = time.monotonic() + seconds
        while (end := self._unread.find(b"\n", self._searched)) < 0:
            self._searched = len(self._unread)
            if self._searched > MAX_REPLY_BYTES:
                raise McpError(f"Its reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB.")
            if self._stdout not in self._selector.get_map():
                self._pump(0.1)  # for its last words
                raise EOFError
            if (left := deadline - time.monotonic()) <= 0:
                return None
            self._pump(left)
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        self._searched = 0
        return line

    def end(self) -> None:
        """Close its input, which asks it to exit; then end whatever is left of its group."""
        self._selector.close()
        self._pipes[0].close()
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_EXIT)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal_number)
        self._process.wait()
        for pipe in self._pipes:
            pipe.close()

    def _pump(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.fd == self._stdin:
                self._write()
            elif not (chunk := os.read(key.fd, 2**16)):
                self._selector.unregister(key.fd)
            elif key.fd == self._stdout:
                self._unread += chunk
            else:
                self.stderr = (self.stderr + chunk)[-_STDERR_KEPT:]

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()
        if not self._unsent:
            self._selector.unregister(self._stdin)
