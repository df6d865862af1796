"""Images, documents and typed answers, in each dialect."""

import random
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from flask_solidloop import Document, Image, Provider
from flask_solidloop.testing import call, run_jobs
from tests.llm.asking import each_dialect, follow_up, refusal, sent, user
from tests.llm.bodies import texts_in
from tests.llm.recordings import walk

chance = random.Random(1)
PHOTO, CHART = (Image(chance.randbytes(30_000), "image/png") for _ in range(2))
INVOICE = Document(chance.randbytes(30_000), name="invoice.pdf")


@each_dialect
def test_attachments_reach_the_model_and_are_stored_once(site, scripted_agent, dialect):
    @site.tools.tool
    def plot() -> list:
        return ["Sales:", CHART]

    agent, model = scripted_agent(dialect, [call("plot"), call("echo")], "Up.", "The same.")
    loop = site.run(agent, ["Compare.", PHOTO, INVOICE])
    follow_up(site, loop, ["And this?", PHOTO])

    assert loop.messages[0].content == ["Compare.", PHOTO, INVOICE]
    assert loop.tool_calls[0].result == ["Sales:", CHART]
    last = model.http_requests[-1].content.decode()
    assert [last.count(part.base64) for part in (PHOTO, CHART, INVOICE)] == [2, 1, 1]
    assert [event.request for event in loop.events if event.kind == "model"][-1] == last
    assert site.sql("SELECT length(data) FROM solid_loop.attachments") == [(30_000,)] * 3
    for table in "messages", "tool_calls", "events":
        [(longest,)] = site.sql(f"SELECT max(length(t::text)) FROM solid_loop.{table} t")
        assert longest < 30_000, table


@each_dialect
def test_a_text_file_goes_as_text(dialect):
    notes = Document("\ufeffa,b\nü,2".encode(), "text/csv; charset=utf-8", name="ä.csv")
    body = sent(Provider("m", dialect=dialect), user([notes]))
    assert '<document name="ä.csv">\na,b\nü,2\n</document>' in texts_in(body)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        *[(name, "") for name in ("app.log", "query.sql", "app.js", "README", None)],
        ("a.md", "application/octet-stream"),
        ("a.csv", "application/vnd.ms-excel"),
        ("a.yml", "application/x-yaml"),
    ],
)
def test_text_is_text_whatever_its_name_or_a_browser_calls_it(name, given):
    [message] = sent(Provider("m"), user([Document(b"Words", given, name)]))["messages"]
    assert "\nWords\n" in message["content"]


@pytest.mark.parametrize("name", [None, "Invoice no. 5", "export.csv"])
def test_a_pdf_is_known_by_its_start(name):
    assert Document(bytearray(b"%PDF-1.7\n\xe2"), name=name).media_type == "application/pdf"


@pytest.mark.parametrize(
    ("data", "name", "told"),
    [
        ("Köln".encode("cp1252"), "a.csv", "not UTF-8"),
        ("Bonn".encode("utf-16-le"), "a.txt", "not UTF-8"),
        ("Bonn".encode("utf-32"), "a.txt", "not UTF-8"),
        ("José,£12".encode("cp1252"), "a.csv", "charset=windows-1252"),
        (b"PK\x03\x04\xff", "a.docx", "pass its media_type"),
        (b"", "a.pdf", "is empty"),
        ("a.pdf", None, "takes the file's bytes"),
    ],
)
def test_a_file_that_the_model_would_get_garbled_is_refused(data, name, told):
    with pytest.raises(ValueError, match=told):
        Document(data, name=name)


@pytest.mark.parametrize(
    ("encoding", "media_type"),
    [
        ("utf-16", ""),
        ("utf-16", "text/csv; charset=windows-1252"),
        ("utf-16-be", "text/csv; charset=UTF-16BE"),
        ("cp1252", "text/csv; charset=windows-1252"),
        ("cp1252", 'application/vnd.ms-excel; name="a.csv";\r\n Charset="ISO-8859-1"'),
        ("utf-8", "text/csv; charset=unknown-8bit"),
    ],
)
def test_a_document_is_read_by_its_mark_or_its_charset(site, scripted_agent, encoding, media_type):
    agent, model = scripted_agent("openai", "Read.")
    document = Document("José,£12,€3".encode(encoding), media_type, "a.csv")
    loop = site.run(agent, [document])
    assert '<document name="a.csv">\nJosé,£12,€3\n</document>' in texts_in(model.requests[0])
    assert loop.messages[0].content == [document]


def test_a_stored_document_loads_even_if_a_new_one_like_it_is_refused(site, scripted_agent):
    agent, _ = scripted_agent("openai", "Read.")
    loop = site.start(agent, [Document(b"Bonn")])
    site.sql("UPDATE solid_loop.attachments SET data = :data", data="Bonn".encode("utf-16-le"))
    run_jobs()
    assert loop.output == "Read."


@pytest.mark.parametrize(
    ("part", "block", "media_type"),
    [
        (lambda: Image(b"\x89PNG\r\n\x1a\n.", "image/jpeg"), "image", "image/png"),
        (lambda: Image(b"\xff\xd8\xff\xe0.", "application/octet-stream"), "image", "image/jpeg"),
        (lambda: Image(b"RIFF\n...WEBP.", "image/png"), "image", "image/webp"),
        (lambda: Image(b"%PDF-1.7", "image/png"), "document", "application/pdf"),
        (lambda: Document(b"GIF89a\xff", name="scan.pdf"), "image", "image/gif"),
    ],
)
def test_a_file_goes_as_what_its_bytes_are(site, scripted_agent, part, block, media_type):
    agent, model = scripted_agent("anthropic", "Seen.")
    site.run(agent, [part()])
    [sent_part] = model.requests[0]["messages"][0]["content"]
    assert (sent_part["type"], sent_part["source"]["media_type"]) == (block, media_type)


class Line(BaseModel):
    kind: Literal["refund"]
    minimum: int = Field(ge=1, description="Items.")


class Claim(BaseModel):
    lines: list[Line] = Field(min_length=1, max_length=9)
    note: str | None = None


CLAIM = Claim(lines=[Line(kind="refund", minimum=2)])
SCHEMA_AT = {
    "openai": ("response_format", "json_schema", "schema"),
    "openai_responses": ("text", "format", "schema"),
    "anthropic": ("output_config", "format", "schema"),
    "gemini": ("generationConfig", "responseJsonSchema"),
}


def schema_in(body, dialect):
    return dict(walk(body)).get(SCHEMA_AT[dialect])


def is_instructed(body):
    return any("only JSON that fits this schema" in text for text in texts_in(body))


@each_dialect
def test_an_output_type_becomes_the_providers_structured_output(site, scripted_agent, dialect):
    agent, model = scripted_agent(dialect, call("echo"), CLAIM, output_type=Claim)
    assert site.run(agent).output == CLAIM
    for body in model.requests:
        assert list(schema_in(body, dialect)["properties"]) == ["lines", "note"]
        assert not is_instructed(body)


def test_anthropic_is_told_in_words_what_its_schemas_cannot_say():
    from anthropic import transform_schema

    body = sent(Provider("m", dialect="anthropic"), output_schema=Claim.model_json_schema())
    ours = schema_in(body, "anthropic")

    assert {path for path, _ in walk(ours) if path[-1:] != ("type",)} == {
        path for path, _ in walk(transform_schema(Claim)) if path[-1:] != ("type",)
    }
    assert ours["$defs"]["Line"]["properties"]["minimum"]["description"] == 'Items. {"minimum": 1}'


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        ("anthropic", "output_config.format.schema: 'additionalProperties: object' is unsupported"),
        ("gemini", "Function calling with a response mime type: 'application/json' is unsupported"),
    ],
)
def test_a_schema_that_is_refused_moves_to_the_system_prompt(site, scripted_agent, dialect, words):
    agent, model = scripted_agent(dialect, refusal(words), CLAIM, output_type=Claim)
    assert site.run(agent).output == CLAIM
    assert schema_in(model.requests[1], dialect) is None
    assert is_instructed(model.requests[1])


def test_a_local_server_is_not_given_a_grammar_that_would_keep_it_from_tools(site, scripted_agent):
    provider = Provider("m", base_url="http://local.test")
    agent, model = scripted_agent("openai", CLAIM, output_type=Claim, provider=provider)
    assert site.run(agent).output == CLAIM
    assert schema_in(model.requests[0], "openai") is None
    assert is_instructed(model.requests[0])
    assert schema_in(sent(provider, output_schema=Claim.model_json_schema()), "openai")
