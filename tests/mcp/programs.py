"""Servers in processes of their own."""

import os
import socket
import subprocess
from contextlib import ExitStack

from tests.harness.processes import ROOT
from tests.harness.waiting import until


class Program(ExitStack):
    """`{port}` in its command, and PORT in its environment, is where it is to listen."""

    def __init__(self, *command, **env):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [str(word).replace("{port}", str(self.port)) for word in command]
        self._env = os.environ | env | {"PORT": str(self.port)}

    def __enter__(self):
        self.process = subprocess.Popen(self._command, cwd=ROOT, env=self._env)
        self.callback(self.process.wait)
        self.callback(self.process.terminate)
        until(self._is_listening, 60)
        return self

    def restart(self):
        self.process.kill()
        self.close()
        self.__enter__()

    def _is_listening(self):
        assert self.process.poll() is None, f"{self._command} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
