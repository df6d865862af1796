"""The shop in real processes: gunicorn, workers, and a model that a test can hold up."""

import sys
from contextlib import ExitStack

import httpx

from tests.harness.model import ModelServer
from tests.harness.processes import Workers
from tests.mcp.programs import Program

APP = "tests.live.shop"


class Deployment(ExitStack):
    def __init__(self, database_url, folder, **config):
        super().__init__()
        self.model = self.enter_context(ModelServer())
        self.workers = self.enter_context(
            Workers(APP, database_url, folder, MODEL_URL=self.model.url, **config)
        )

    def web(self, *, threads, **env):
        """Returns its address. With one thread, that is gunicorn's sync worker."""
        options = f"--threads={threads}", "--graceful-timeout=0", "--log-level=warning"
        command = sys.executable, "-m", "gunicorn", "--bind=127.0.0.1:{port}", f"{APP}:app"
        return self.enter_context(Program(*command, *options, **self.workers.env | env)).url


def start_loop(admin_url, content):
    """Returns the address of its page."""
    form, own = {"agent": "Support", "content": content}, {"Sec-Fetch-Site": "same-origin"}
    response = httpx.post(f"{admin_url}/loops", data=form, headers=own, timeout=60)
    return str(response.next_request.url)
