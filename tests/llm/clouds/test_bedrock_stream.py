"""AWS's binary event stream: whole, split, damaged, cut off, and with exceptions."""

import json
import random
import struct
from base64 import b64encode
from itertools import pairwise
from zlib import crc32

import httpx
import pytest
from anthropic import AnthropicBedrock, APIStatusError

from flask_solidloop import Bedrock, Fault, Provider
from flask_solidloop.testing import Script
from tests.llm.asking import ask, failure, through_retries
from tests.llm.recordings import RECORDINGS, needs_recordings, provider_of

BEDROCK = Bedrock(region="us-east-1")
LABEL = "application/vnd.amazon.eventstream"


def frame(payload, **headers):
    packed = b""
    for name, value in headers.items():
        name = f":{name}".replace("_", "-").encode()
        packed += bytes([len(name)]) + name + struct.pack("!BH", 7, len(value)) + value.encode()
    lengths = struct.pack("!II", len(packed) + len(payload) + 16, len(packed))
    start = lengths + struct.pack("!I", crc32(lengths)) + packed + payload
    return start + struct.pack("!I", crc32(start))


def chunk(event):
    data = json.dumps(event, ensure_ascii=False, indent=1).encode()
    payload = json.dumps({"bytes": b64encode(data).decode(), "p": "abcd"}).encode()
    return frame(payload, message_type="event", event_type="chunk")


def exception(kind, words):
    payload = json.dumps({"message": words}).encode()
    return frame(payload, message_type="exception", exception_type=kind)


TEXT = "Grüße\u2028🌍\n"
START = {"role": "assistant", "content": [], "usage": {"input_tokens": 9, "output_tokens": 1}}
EVENTS = [
    {"type": "message_start", "message": START},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 4}},
    {"type": "message_stop", "amazon-bedrock-invocationMetrics": {"inputTokenCount": 9}},
]
FRAMES = [chunk(event) for event in EVENTS]


def response(*pieces, label=LABEL):
    return httpx.Response(200, headers={"content-type": label}, content=iter(pieces))


def answering(*pieces, **options):
    script = Script(response(*pieces, **options))
    return Provider("m", dialect=BEDROCK, api_key="key", transport=script)


def test_the_sdk_reads_these_frames_as_we_do(gateway):
    throttled = [*FRAMES[:3], exception("throttlingException", "Slow down.")]
    gateway.says(response(*FRAMES), response(*FRAMES), response(*throttled))
    ours = ask(gateway.provider(BEDROCK))
    question = {"model": "m", "max_tokens": 9, "messages": []}
    with AnthropicBedrock(aws_region="us-east-1", api_key="key", base_url=gateway.url) as sdk:
        with sdk.messages.stream(**question) as stream:
            theirs = stream.get_final_message()
        with pytest.raises(APIStatusError, match="Slow down"):
            list(sdk.messages.create(**question, stream=True))

    assert ours.content == theirs.content[0].text == TEXT
    assert ours.usage.prompt == theirs.usage.input_tokens == 9
    assert ours.usage.completion == theirs.usage.output_tokens == 4


@needs_recordings
def test_each_recorded_stream_reads_the_same_in_frames_split_anywhere():
    def meaning(reply):
        blocks = (reply.native or {}).get("blocks")
        return reply.content, reply.reasoning, reply.tool_calls, reply.usage, reply.finish, blocks

    streams = {
        name: each
        for name, each in RECORDINGS.items()
        if each["dialect"] == "anthropic" and each["stream"] and each["response"]["status"] == 200
    }
    assert len(streams) > 15
    for name, recording in streams.items():
        lines = recording["response"]["body"].split("\n")
        body = b"".join(chunk(json.loads(line[5:])) for line in lines if line.startswith("data:"))
        cuts = sorted(random.Random(name).choices(range(len(body)), k=len(body) // 50))
        pieces = [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]
        expected = meaning(ask(provider_of(recording)))
        assert meaning(ask(answering(body))) == meaning(ask(answering(*pieces))) == expected, name


@pytest.mark.parametrize("label", [LABEL, "text/event-stream"])
def test_it_is_read_byte_by_byte_under_any_label_and_past_unknown_frames(label):
    body = frame(b"?", message_type="event", event_type="news") + b"".join(FRAMES)
    pieces = [b"", *(bytes([byte]) for byte in body)]
    assert ask(answering(*pieces, label=label)).content == TEXT


def test_text_is_passed_on_before_the_next_frame_is_read():
    heard = []

    def frames():
        yield from FRAMES[:3]
        heard.append("the next read")
        yield from FRAMES[3:]

    script = Script(httpx.Response(200, content=frames()))
    ask(Provider("m", dialect=BEDROCK), transport=script, on_text=lambda _, t: heard.append(t))
    assert heard == [TEXT, "the next read"]


def test_a_damaged_byte_anywhere_is_transient():
    body = b"".join(FRAMES)
    for at in range(0, len(body), 3):
        error = failure(answering(body[:at], bytes([body[at] ^ 0x41]), body[at + 1 :]))
        assert (error.fault, "damaged" in str(error)) == (Fault.TRANSIENT, True), at


@pytest.mark.parametrize("payload", [b"", b"[]", b"{}", b'{"bytes": "a"}', b'{"bytes": 1}'])
def test_a_sound_frame_that_holds_no_event_is_transient(payload):
    error = failure(answering(frame(payload, message_type="event", event_type="chunk")))
    assert (error.fault, "damaged" in str(error)) == (Fault.TRANSIENT, True)


def test_a_stream_cut_off_before_its_stop_reason_is_transient():
    body = b"".join(FRAMES[:5])
    for length in [*range(0, len(body), 7), len(body) - 1]:
        error = failure(answering(body[:length]))
        assert (error.fault, "cut off" in str(error)) == (Fault.TRANSIENT, True), length


@pytest.mark.parametrize(
    ("kind", "words", "fault"),
    [
        ("throttlingException", "Input is too long for this minute.", Fault.TRANSIENT),
        ("internalServerException", "Oops.", Fault.TRANSIENT),
        ("modelStreamErrorException", "Oops.", Fault.TRANSIENT),
        ("modelTimeoutException", "Late.", Fault.TRANSIENT),
        ("serviceUnavailableException", "Busy.", Fault.TRANSIENT),
        ("validationException", "Malformed input request.", Fault.PERMANENT),
        ("validationException", "Input is too long for requested model.", Fault.OVERFLOW),
    ],
)
def test_an_exception_in_the_stream_is_sorted(kind, words, fault):
    as_error = frame(b"", message_type="error", error_code=kind, error_message=words)
    for last in exception(kind, words), as_error:
        error = failure(answering(*FRAMES[:3], last))
        assert (error.fault, str(error)) == (fault, f"{kind}: {words}")


def test_a_loop_retries_and_logs_the_stream_as_redacted_text(site, gateway):
    key = "hush-0123456789"
    echo = chunk({"type": "error", "error": {"type": "overloaded_error", "message": key}})
    gateway.says(response(*FRAMES[:3], echo), response(FRAMES[0][:-1], b"?"), response(*FRAMES))
    agent = site.agent(provider=gateway.provider(BEDROCK, api_key=key))
    loop = through_retries(site, site.run(agent))

    assert loop.output == TEXT
    log = "".join(event.response for event in loop.events)
    assert '"message": "[redacted]"' in log
    assert "Grüße" in log
