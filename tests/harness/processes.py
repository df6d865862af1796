"""Real `flask solidloop worker` processes."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.harness.waiting import until

ROOT = Path(__file__).parents[2]


class Workers(ExitStack):
    """`app` is a module that configures itself with `from_prefixed_env`."""

    def __init__(self, app, database_url, folder, **config):
        """A setting in lower case gets the SOLIDLOOP_ prefix."""
        super().__init__()
        self.app, self.log = app, Path(folder, "workers.log")
        config["SQLALCHEMY_DATABASE_URI"] = database_url
        self.env = os.environ | {
            f"FLASK_{key if key.isupper() else f'SOLIDLOOP_{key.upper()}'}": json.dumps(value)
            for key, value in config.items()
        }
        self.log.touch()
        self.callback(lambda: print(self.log.read_text()[-20_000:]))

    def start(self, *options):
        command = [
            sys.executable,
            "-m",
            "flask",
            "--app",
            self.app,
            "solidloop",
            "worker",
            *options,
        ]
        with self.log.open("a") as log:
            process = subprocess.Popen(command, cwd=ROOT, env=self.env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def ready(self, *options):
        process = self.start(*options)
        until(lambda: f"Worker {process.pid} is ready" in self.log.read_text(), 60)
        return process
