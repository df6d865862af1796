"""What each large or awkward input costs, against a tenth of it, under caps on memory and time.

python -m tests.benchmarks.large_inputs [NAME]...
"""

import gc
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import suppress

import httpx

from flask_solidloop import Image, Provider
from flask_solidloop.llm.chat import ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call, run_jobs, script
from flask_solidloop.testing.postgres import temporary_database
from tests.harness.site import Site

MEMORY_CAP = 2 * 2**30
CPU_CAP = 30
SPARSE_TABLE = "a|" * 255 + "\n" + "-|" * 255 + "\n" + "b\n" * 256 + "\n"


def images(count, size):
    return [Image(b"\x89PNG\r\n" + os.urandom(size - 6), "image/png") for _ in range(count)]


def answering(site, seconds=0):
    """An agent whose model drops each request unread, so that only our own cost is measured."""
    reply = {"choices": [{"message": {"content": "Seen."}, "finish_reason": "stop"}]}

    def answer(request):
        time.sleep(seconds)
        return httpx.Response(200, json=reply)

    transport = httpx.MockTransport(answer)
    return site.agent(provider=Provider("m", base_url="http://model.test/v1", transport=transport))


def admin_page(text):
    def prepare(site, size):
        site.solidloop.admin_auth(lambda request: "me")
        script(agent := site.agent(), text(size))
        path, client = f"/solidloop/loops/{site.run(agent).id}", site.app.test_client()
        client.get("/solidloop/loops")
        return lambda: client.get(path).status

    return prepare


def reply_of(deltas):
    return stream_of("openai", lambda n: [{"choices": [{"delta": each}]} for each in deltas(n)])


def anthropic_events(size):
    block, delta = (
        {"type": "tool_use", "name": "f"},
        {"type": "input_json_delta", "partial_json": "{text}"},
    )
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from [{"type": "content_block_delta", "index": 0, "delta": delta}] * size
    yield {"type": "message_stop"}


def gemini_events(size):
    parts = [{"text": "word ", "thoughtSignature": "signed"}]
    return [{"candidates": [{"content": {"parts": parts}}]}] * size


def responses_events(size):
    item = {"type": "message", "content": [{"text": "word "}]}
    for number in range(size):
        yield {"type": "response.output_item.done", "output_index": size - number, "item": item}
    yield {"type": "response.completed", "response": {}}


def stream_of(dialect, events_of):
    def prepare(site, size):
        events = events_of(size)
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
        packets = [body[at : at + 4096].encode() for at in range(0, len(body), 4096)]
        transport = httpx.MockTransport(lambda request: httpx.Response(200, content=iter(packets)))
        provider = Provider("m", base_url="http://model.test", dialect=dialect, transport=transport)
        exchange = Exchange(provider, ModelRequest(messages=[ChatMessage("user", "Hi")]))
        return lambda: (exchange.open(), exchange.read(lambda kind, text: None))

    return prepare


def arguments(size, call_id=lambda number: "c", name="f"):
    for number, piece in enumerate(['{"a": "', *["{text}"] * size, '"}']):
        function = {"name": name if number else "f", "arguments": piece}
        yield {"tool_calls": [{"index": 0, "id": call_id(number), "function": function}]}


def calls_in_text(piece):
    return lambda site, size: lambda: extract_xml_calls(Reply(piece * size))


def message_of(file_size):
    def prepare(site, size):
        agent, files = answering(site), images(size, file_size)

        def send():
            with suppress(ValueError):
                assert site.run(agent, files).output == "Seen."

        return send

    return prepare


def turn_after(file_size):
    def prepare(site, size):
        loop = site.run(answering(site))
        for _ in range(size):
            site.commit(loop.send(images(1, file_size)))

        def turn():
            run_jobs()
            assert site.fresh(loop).status == "completed", loop.error

        return turn

    return prepare


def turns_at_once(count):
    def prepare(site, size):
        # That limit would count the pages that each thread's heap has given back.
        resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))
        agent, files = answering(site, seconds=1), images(count, size // count)
        loops = [site.start(agent, files) for _ in range(16)]

        def turns():
            site.worker(threads=16)
            assert [loop.wait(60).output for loop in loops] == ["Seen."] * 16

        return turns

    return prepare


def result_of(file_size):
    def prepare(site, size):
        files = images(size, file_size)
        site.tools.tool(lambda: files, name="scan")
        script(agent := site.agent(), call("scan"), "Seen.")
        return lambda: site.run(agent)

    return prepare


def fork(site, size):
    loop = site.run(answering(site), images(size, 200))
    return lambda: site.commit(loop.fork(loop.messages[-1]))


def state(site, size):
    loop = site.run(answering(site))

    def update():
        for key in "abcd":
            with suppress(ValueError):
                site.commit(loop.update_state(**{key: "x" * size}))

    return update


INPUTS = {
    "sparse_tables": (admin_page(lambda n: (SPARSE_TABLE * 11)[:n]), 17_000),
    "open_brackets": (admin_page(lambda n: "![" * n), 10_000),
    "lazy_quotes": (admin_page(lambda n: ">" * 15 + "a\n" + "b\n" * n), 10_000),
    "nested_json": (
        admin_page(lambda n: '{"a":' + "[" * 190 + "1," * n + "1" + "]" * 190 + "}"),
        9000,
    ),
    "repeated_ids": (reply_of(arguments), 40_000),
    "fresh_ids": (reply_of(lambda n: arguments(n, str, "")), 40_000),
    "anthropic": (stream_of("anthropic", anthropic_events), 40_000),
    "gemini": (stream_of("gemini", gemini_events), 40_000),
    "responses": (stream_of("openai_responses", responses_events), 40_000),
    "leading_blanks": (reply_of(lambda n: [{"content": "\n" * 20}] * n), 40_000),
    "one_event": (reply_of(lambda n: [{"content": "x" * n}]), 15_000_000),
    "late_think_tag": (
        reply_of(lambda n: [{"content": "x" * 1000}] * n + [{"content": "</think>"}]),
        15_000,
    ),
    "garbled_calls": (calls_in_text("<tool_call>{oops</tool_call>"), 40_000),
    "unclosed_calls": (calls_in_text('<tool_call>{"name": "f"} and '), 40_000),
    "largest_images": (message_of(32 * 2**20), 10),
    "small_images": (message_of(200), 5000),
    "screenshots": (turn_after(500_000), 80),
    "largest_history": (turn_after(32 * 2**20), 10),
    "uploads_at_once": (turns_at_once(3), 60 * 2**20),
    "screenshots_at_once": (turns_at_once(120), 60 * 2**20),
    "largest_result": (result_of(32 * 2**20), 10),
    "many_results": (result_of(20_000), 1000),
    "fork": (fork, 5000),
    "state": (state, 9_000_000),
}


def measure(url: str, name: str, size: int) -> None:
    """Print the CPU seconds of one input, and the process's peak megabytes."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, -1))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP, CPU_CAP))
    with Site(url) as site:
        upgrade(site.runtime.engine)
        site.run(site.agent("WarmUp", provider=answering(site).provider))
        gc.freeze()  # As a worker does.
        work = INPUTS[name][0](site, size)
        began = time.process_time()
        work()
        seconds, peak = time.process_time() - began, resource.getrusage(0).ru_maxrss * 1024
        assert peak < MEMORY_CAP, f"The peak was {peak >> 20} MB."
        print(seconds, peak / 2**20)


def in_a_process(server_url: str, name: str, size: int) -> list[float]:
    """Empty if the process failed, as it does at either cap."""
    with temporary_database(server_url) as url:
        code = f"from {__spec__.name} import measure; measure({url!r}, {name!r}, {size})"
        child = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE)
        return [] if child.returncode else list(map(float, child.stdout.split()))


def main() -> int:
    failures = 0
    with LocalPostgres() as postgres:
        for name in sys.argv[1:] or INPUTS:
            size = INPUTS[name][1]
            tenth, whole = (in_a_process(postgres.url, name, n) for n in (size // 10, size))
            if tenth and whole:
                cost = f"{whole[0]:.2f} s, {whole[0] / tenth[0]:.1f} times a tenth"
                print(f"{name} ({size:,}): {cost}; peak {whole[1]:.0f} MB", flush=True)
            else:
                failures += 1
                print(f"{name} ({size:,}): FAILED", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
