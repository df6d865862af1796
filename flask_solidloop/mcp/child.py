"""A server's process, which exchanges JSON-RPC lines with any number of threads at once."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from io import BufferedReader
from queue import SimpleQueue
from threading import Lock, Thread
from typing import IO, Any, cast

from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.transport import (
    MAX_REPLY_BYTES,
    Listener,
    answer_to,
    is_reply_to,
    too_large,
)

_STDERR_KEPT = 8192
_SECONDS_TO_EXIT = 1.0
# Its input closes when we die, also by SIGKILL, which leaves us no time to end the server.
_WATCHDOG = 'read _; sleep 1; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'


class Child:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        pipe, null = subprocess.PIPE, subprocess.DEVNULL
        # A session of its own: `npx` and `uvx` start the real server as a grandchild.
        self._process = process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, start_new_session=True
        )
        self._watchdog = None
        with suppress(OSError):  # Without a shell, only its closed input tells the server to exit.
            watch = ["/bin/sh", "-c", _WATCHDOG, str(process.pid)]
            self._watchdog = subprocess.Popen(
                watch, stdin=pipe, stdout=null, stderr=null, start_new_session=True
            )
        self.id = os.urandom(8).hex()
        self.is_alive = True
        self.stderr = b""
        """The end of what it has written there."""
        self._closed_at = 0.0
        self._lock, self._ending = Lock(), Lock()
        self._waiting: dict[str, Future[tuple[Any, bytes]]] = {}
        self._listeners: set[Listener] = set()
        self._unsent: SimpleQueue[bytes | None] = SimpleQueue()
        self._stderr_reader = Thread(target=self._read_stderr, args=[process.stderr], daemon=True)
        self._stderr_reader.start()
        Thread(target=self._read, args=[process.stdout], daemon=True).start()
        Thread(target=self._write, args=[process.stdin], daemon=True).start()

    def send(self, message: Json) -> None:
        self._unsent.put(protocol.encode(message) + b"\n")

    def request(self, message: Json, listener: Listener | None = None) -> Future[tuple[Any, bytes]]:
        """The reply and its line, or `EOFError` if it exits. Cancel the future to stop waiting."""
        reply: Future[tuple[Any, bytes]] = Future()
        with self._lock:
            if self.is_alive:
                self._waiting[message["id"]] = reply
                if listener:
                    self._listeners.add(listener)
                self.send(message)
            else:
                reply.set_exception(EOFError())
        reply.add_done_callback(lambda _: self._waiting.pop(message["id"], None))
        if listener:
            reply.add_done_callback(lambda _: self._listeners.discard(listener))
        return reply

    def close_input(self) -> None:
        """Asks it to exit. It takes no more requests."""
        with self._lock:
            self.is_alive = False
            self._closed_at = self._closed_at or time.monotonic()
        self._unsent.put(None)

    def end(self) -> None:
        """Gives it a moment to exit, and then ends whatever is left of its process group."""
        self.close_input()
        with self._ending:
            if self._process.returncode is not None:
                return
            for stage, signal_number in enumerate([signal.SIGTERM, signal.SIGKILL], 1):
                deadline = self._closed_at + stage * _SECONDS_TO_EXIT
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(max(deadline - time.monotonic(), 0.05))
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal_number)
            self._process.wait()
            if self._watchdog:
                with self._watchdog:
                    self._watchdog.kill()

    def _read(self, stdout: IO[bytes]) -> None:
        error: Exception = EOFError()
        with stdout:
            while line := stdout.readline(MAX_REPLY_BYTES + 1):
                if len(line) > MAX_REPLY_BYTES:
                    error = too_large()
                    break
                self._dispatch(protocol.decode(line), line.rstrip())
        self._stderr_reader.join(0.1)  # The reason for its exit may still be on its way.
        with self._lock:
            self.is_alive = False
        for reply in list(self._waiting.values()):
            if reply.set_running_or_notify_cancel():
                reply.set_exception(type(error)(*error.args))

    def _dispatch(self, received: Any, line: bytes) -> None:
        """`received` is `None` for a banner or a stray print()."""
        if protocol.is_request(received):
            listeners = list(self._listeners.copy())
            if "id" not in received:
                for listener in listeners:
                    listener.hear(received)
            # Nothing says which of several calls a request belongs to.
            elif answer := answer_to(received, listeners[0] if len(listeners) == 1 else None):
                self.send(answer)
        waiting = self._waiting.copy().items()
        answered = [reply for id_, reply in waiting if is_reply_to({"id": id_}, received)]
        # An error without an id fits every request, so among several it answers none.
        if len(answered) == 1 and answered[0].set_running_or_notify_cancel():
            answered[0].set_result((received, line))

    def _read_stderr(self, stderr: IO[bytes]) -> None:
        with stderr:
            while chunk := cast(BufferedReader, stderr).read1():
                self.stderr = (self.stderr + chunk)[-_STDERR_KEPT:]

    def _write(self, stdin: IO[bytes]) -> None:
        with suppress(BrokenPipeError), stdin:
            for line in iter(self._unsent.get, None):
                stdin.write(line)
                stdin.flush()
