"""Commands as a person runs them: in a shell, with a process group of their own."""

import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.harness.waiting import until

PATIENCE = 120


class Terminal:
    def __init__(self, command, **options):
        self.command = command
        self._screen = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            ["/bin/sh", "-ec", command],
            stdin=subprocess.PIPE,
            stdout=self._screen,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()
        print(f"$ {self.command}\n{self.output}")  # pytest shows it if the test fails.
        self._screen.close()

    @property
    def output(self):
        return Path(self._screen.name).read_text()

    def shows(self, pattern):
        """Waits for the pattern, and returns its match."""

        def look():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, self.output)
            assert found or not has_ended, f"It ended without {pattern!r}:\n{self.output}"
            return found

        return until(look, PATIENCE)

    def ends(self, status=0):
        assert self.process.wait(PATIENCE) == status, self.output
        return self.output

    def press_enter(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)
