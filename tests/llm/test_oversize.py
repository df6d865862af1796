"""A reply that never ends fails its loop, and the worker lives on."""

import resource
import zlib
from itertools import chain, repeat

import httpx
import psutil
import pytest

from tests.harness.processes import Workers
from tests.llm.asking import call_delta, delta, frames
from tests.llm.worker_app import Forecaster

HEADROOM = 400 * 2**20
TEXT = "x" * 2**16


def endless(start, piece, status=200, **headers):
    return httpx.Response(status, headers=headers, content=chain([start], repeat(piece)))


def compressed():
    packer = zlib.compressobj(wbits=31)
    start = packer.compress(b'{"choices": "') + packer.flush(zlib.Z_FULL_FLUSH)
    piece = packer.compress(b"x" * 2**26) + packer.flush(zlib.Z_FULL_FLUSH)
    return endless(start, piece, **{"content-encoding": "gzip"})


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux caps another process's memory")
def test_an_endless_reply_fails_its_loop_under_a_memory_cap(site, gateway, tmp_path):
    item = {"type": "response.output_item.done", "item": {"type": "other", "text": TEXT}}
    replies = {
        "text": ("openai", endless(b"", frames(delta(content=TEXT)))),
        "arguments": ("openai", endless(b"", frames(call_delta("f", TEXT, index=0)))),
        "one event": ("anthropic", endless(b'data: {"text": "', TEXT.encode())),
        "one body": ("gemini", endless(b'{"text": "', TEXT.encode())),
        "items": ("openai_responses", endless(b"", frames(item))),
        "compressed": ("openai", compressed()),
        "error page": ("openai", endless(b"<html>", TEXT.encode(), 400)),
    }
    site.solidloop.agent(Forecaster)

    def run(dialect, reply):
        gateway.says(reply)
        state = {"model": "m", "dialect": dialect, "base_url": gateway.url}
        return site.start(Forecaster, state=state).wait(60)

    with Workers("tests.llm.worker_app", site.url, tmp_path) as workers:
        worker = psutil.Process(workers.ready("--threads=1").pid)
        assert run("openai", "Hi.").output == "Hi."
        cap = worker.memory_info().data + HEADROOM
        worker.rlimit(resource.RLIMIT_DATA, (cap, cap))

        for kind, (dialect, reply) in replies.items():
            loop = run(dialect, reply)
            assert (loop.status, loop.reason) == ("failed", "provider_error"), kind
            assert ("HTTP 400" if kind == "error page" else "over the limit of") in loop.error, kind
            assert len(loop.events[-1].response) <= 2**16, kind

        assert run("openai", "Still here.").output == "Still here."
