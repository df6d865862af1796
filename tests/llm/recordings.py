"""Real traffic from public test suites, in the folder that SOLIDLOOP_RECORDINGS names."""

import json
import os
import random
from itertools import pairwise
from pathlib import Path

import httpx
import pytest

from flask_solidloop.llm.provider import Provider

FOLDER = os.environ.get("SOLIDLOOP_RECORDINGS")
RECORDINGS = {
    path.stem: json.loads(path.read_bytes()) | {"dialect": path.parent.name}
    for path in (sorted(Path(FOLDER).glob("*/*.json")) if FOLDER else [])
}

needs_recordings = pytest.mark.skipif(not RECORDINGS, reason="set SOLIDLOOP_RECORDINGS")


def provider_of(recording, pieces=None):
    """A provider that answers with the recorded response, in these pieces if given."""
    response = recording["response"]
    headers = {"content-type": response["content_type"], **response.get("headers", {})}

    def answer(request):
        content = iter(pieces or [response["body"].encode()])
        return httpx.Response(response["status"], headers=headers, content=content)

    return Provider(
        recording["request"]["body"].get("model", "gemini"),
        dialect=recording["dialect"],
        base_url=f"https://{recording['provider'].replace('_', '-')}.test",
        stream=recording["stream"],
        transport=httpx.MockTransport(answer),
    )


def splits_of(recording):
    """The response's body whole, and in pieces that end anywhere, inside characters too."""
    body = recording["response"]["body"].encode()
    chance = random.Random(body)
    yield [body]
    for count in (3, 150):
        cuts = sorted(chance.sample(range(1, len(body)), min(count, len(body) - 1)))
        yield [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


def walk(value, path=()):
    """Every value inside some JSON, with the keys that lead to it."""
    yield path, value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from walk(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from walk(item, path)


def signatures_in(value):
    keys = {"signature", "thoughtSignature", "thought_signature", "encrypted_content", "data"}
    return [
        (path, item)
        for path, item in walk(value)
        if path and path[-1] in keys and item and isinstance(item, str)
    ]
