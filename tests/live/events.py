"""Reads server-sent events as a browser does."""

import json
import time
from collections import defaultdict

from httpx_sse._decoders import SSEDecoder

THREADED = {"wsgi.multithread": True, "SERVER_SOFTWARE": "Werkzeug/3"}


def parse(body):
    """Every block, also one that only carries an id."""
    decoder = SSEDecoder()
    return [event for line in body.split("\n") if (event := decoder.decode(line))]


class Poller:
    """An EventSource on a server that ends each response at once."""

    def __init__(self, path):
        self.path, self.last_id, self.retry, self.events = path, "", None, []

    def request(self, site):
        with site.app.app_context():
            return site.app.test_client().get(self.path, headers={"Last-Event-ID": self.last_id})

    def poll(self, site, *, most=None):
        """With `most`, the connection breaks after that many events."""
        while (response := self.request(site)).text.startswith("retry:"):
            time.sleep(0.05)  # Polls in a tight loop have used up the process's time for reading.
        assert response.mimetype == "text/event-stream"
        news = []
        for event in parse(response.text):
            if len(news) == most:
                break
            self.last_id, self.retry = event.id, event.retry or self.retry
            if event.data:
                news.append((event.event, json.loads(event.data)))
        self.events += news
        return news


def texts(events, kind="text"):
    """What a page that only appends and resets would show, by message."""
    shown = defaultdict(str)
    for event, data in events:
        if event == "reset":
            shown.pop(data["message"], None)
        elif event == kind:
            assert data["offset"] == len(shown[data["message"]])
            shown[data["message"]] += data["text"]
    return list(shown.values())


def names(events):
    return [event for event, _ in events]


def pairs(updates):
    return [(update.event, update.data) for update in updates]
