import json

import pytest

from flask_solidloop import Loop
from flask_solidloop.testing import run_jobs


class Customer:
    """Posts as the AI SDK does, to the chat `one`."""

    def __init__(self, site, token):
        self.site, self.http = site, site.app.test_client()
        self.http.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {token}"

    def post(self, *messages, headers=(), **body):
        body = {"id": "one", "messages": messages, "trigger": "submit-message"} | body
        headers = {"Accept": "application/json", **dict(headers)}
        response = self.http.post("/support/chat", json=body, headers=headers)
        self.site.fresh(None)
        run_jobs()
        return response

    def say(self, text, id="m1", files=(), **options):
        return self.post(user(text, id, files), **options)

    def history(self, query=""):
        return self.http.get(f"/support/chat/one{query}").json

    def texts(self, query=""):
        parts = (part for each in self.history(query)["messages"] for part in each["parts"])
        return [part["text"] for part in parts if part["type"] == "text"]

    def everything(self):
        """All that it can read of the chat."""
        stream = self.http.get("/support/chat/one/stream").text
        return json.dumps([self.history(), self.http.get("/support/chats").json]) + stream

    @property
    def loop(self):
        return self.site.db.session.query(Loop).order_by(Loop.id).first()


def user(text, id="m1", files=()):
    return {"id": id, "role": "user", "parts": [*files, {"type": "text", "text": text}]}


@pytest.fixture
def serve(site):
    def serve(agent, **options):
        options = {"auth": lambda token, request: token} | options
        site.app.register_blueprint(agent.blueprint(**options), url_prefix="/support")
        return Customer(site, "visitor 1")

    return serve
