"""How long an ordinary page takes on gunicorn beside many viewers, and the memory that they cost.

python -m tests.benchmarks.viewers [VIEWERS]
"""

import asyncio
import re
import socket
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from tempfile import TemporaryDirectory

import httpx
import psutil

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, script
from flask_solidloop.testing.postgres import temporary_database
from tests.harness.site import Site
from tests.live.deployment import Deployment
from tests.live.events import parse

REPLY = "A long reply. " * 430_000


@dataclass
class Figures:
    slowest_page: float
    added_megabytes: float
    whole_reply_seconds: float
    """How long one more viewer, who does read, then takes to get the long reply."""


def request_for(loop_id: int, last_id: bytes = b"", version: bytes = b"1.0") -> bytes:
    head = b"GET /chats/%d/stream HTTP/%s\r\nHost: localhost\r\nLast-Event-ID: %s\r\n\r\n"
    return head % (loop_id, version, last_id)


async def browser(port: int, loop_id: int) -> None:
    """Reads, and reconnects when it is told to, as an `EventSource` does."""
    last_id = b""
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(request_for(loop_id, last_id))
            body = await reader.read()
        finally:
            writer.close()
        last_id = re.findall(rb"^id: (.*)", body, re.M)[-1]
        await asyncio.sleep(int(re.findall(rb"retry: (\d+)", body)[-1]) / 1000)


async def crowd(url: str, viewers: int, per_second: int, live_id: int, long_id: int) -> Figures:
    """Watch the home page and the memory while viewers join and for a while after."""
    port, tasks, pages = httpx.URL(url).port, [], []
    web = max(
        (p for p in psutil.Process().children(True) if f"--bind=127.0.0.1:{port}" in p.cmdline()),
        key=lambda process: len(process.parents()),
    )

    async def visit() -> None:
        async with httpx.AsyncClient(timeout=20, headers={"Connection": "close"}) as client:
            while True:
                began = time.monotonic()
                (await client.get(url)).raise_for_status()
                pages.append((time.monotonic() - began, web.memory_info().rss))
                await asyncio.sleep(0.1)

    idle, visitor = web.memory_info().rss, asyncio.create_task(visit())
    with ExitStack() as unread:
        for number in range(viewers):
            if number % 2:
                tasks.append(asyncio.create_task(browser(port, live_id)))
            else:
                client = unread.enter_context(socket.create_connection(("127.0.0.1", port)))
                client.sendall(request_for(long_id, version=b"1.1" if number % 4 else b"1.0"))
            await asyncio.sleep(1 / per_second)
        await asyncio.sleep(6)
        answered = len(pages)
        while len(pages) == answered and not visitor.done():
            await asyncio.sleep(0.1)
        for task in *tasks, visitor:
            if not task.cancel():
                task.result()
        began = time.monotonic()
        assert await asyncio.to_thread(whole_reply, f"{url}/chats/{long_id}/stream") == REPLY
    slowest, most = map(max, zip(*pages, strict=True))
    return Figures(slowest, (most - idle) / 2**20, time.monotonic() - began)


def whole_reply(url: str) -> str:
    last_id = ""
    while True:
        for event in parse(httpx.get(url, headers={"Last-Event-ID": last_id}, timeout=60).text):
            if event.event == "message" and event.data:
                return event.json()["text"]
            last_id = event.id
            time.sleep((event.retry or 0) / 1000)


def measure(site: Site, threads: int, viewers: int, per_second: int) -> Figures:
    """Half of the viewers follow a live loop. The others ask for a 6 MB reply, and never read."""
    reply = {"choices": [{"message": {"content": REPLY}, "finish_reason": "stop"}]}
    script(agent := site.agent(), httpx.Response(200, json=reply))
    long_id, live_id = site.run(agent).id, site.start(agent).id
    with TemporaryDirectory() as folder, Deployment(site.url, folder) as deployment:
        url = deployment.web(threads=threads)
        httpx.get(url, timeout=60)
        return asyncio.run(crowd(url, viewers, per_second, live_id, long_id))


def main(viewers: int = 1000) -> None:
    with LocalPostgres() as postgres:
        for per_second, threads in product([50, 500], [2, 8, 50]):
            with temporary_database(postgres.url) as url, Site(url) as site:
                upgrade(site.runtime.engine)
                figures = measure(site, threads, viewers, per_second)
                print(f"{viewers} viewers, {per_second} a second, {threads} threads:", figures)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
