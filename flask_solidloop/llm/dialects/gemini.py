"""Google's generateContent, on AI Studio and on Vertex."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from urllib.parse import quote

from flask_solidloop.content import Content, Part, attachments_of, parts_of, text_of
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call, ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, Dialect, OnText
from flask_solidloop.llm.dialects import gemini_reply
from flask_solidloop.llm.dialects.fields import is_versioned
from flask_solidloop.llm.dialects.layout import laid_out

UNSIGNED = base64.b64encode(b"context_engineering_is_the_way_to_go").decode()
"""What Google takes in place of a signature, on a call that another model made."""


class Gemini(Dialect):
    name = "gemini"
    base_url = "https://generativelanguage.googleapis.com"
    base_url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    structured_output = True

    def url(self, base_url: str, model: str, stream: bool) -> str:
        base_url = base_url.removesuffix("/models")
        vertex = "aiplatform." in base_url or "/projects/" in base_url
        if not is_versioned(base_url):
            base_url += "/v1" if vertex else "/v1beta"
        if vertex and "/publishers/" not in base_url:
            base_url += "/publishers/google"
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"{base_url}/models/{quote(model.removeprefix('models/'), safe='@')}:{method}"

    def headers(self, base_url: str, api_key: str | None) -> dict[str, str]:
        # A Vertex project takes OAuth tokens, and API keys too, which Google's prefixes give away.
        if not api_key or ("/projects/" in base_url and not api_key.startswith(("AIza", "AQ."))):
            return super().headers(base_url, api_key)
        return {"x-goog-api-key": api_key}

    def encode(self, request: ModelRequest, model: str, stream: bool) -> JSON:
        body: JSON = {}
        if request.system:
            body["systemInstruction"] = {"parts": [{"text": request.system}]}
        if request.tools:
            functions = [
                {
                    "name": t.name,
                    "description": t.description,
                    "parametersJsonSchema": t.input_schema,
                }
                for t in request.tools
            ]
            body["tools"] = [{"functionDeclarations": functions}]
        if request.output_schema is not None:
            body["generationConfig"] = {
                "responseMimeType": "application/json",
                "responseJsonSchema": request.output_schema,
            }
        body["contents"] = _contents(request.messages, model)
        return body

    def decode(self, body: JSON) -> Reply:
        return gemini_reply.read_body(body)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return gemini_reply.read_stream(events, on_text)


def _contents(history: list[ChatMessage], model: str) -> list[JSON]:
    contents: list[JSON] = []
    results: list[ChatMessage] = []
    with_ids = False
    for message in history:
        if message.role == "tool":
            results.append(message)
            continue
        contents += _results(results, with_ids)
        results = []
        if message.role == "assistant":
            # Ids go back only where Gemini gave them. Without them it pairs results by order.
            with_ids = bool(message.native and message.native.get("ids"))
            contents.append({"role": "model", "parts": _model_parts(message, model, with_ids)})
        elif parts := _parts(message.content):
            contents.append({"role": "user", "parts": parts})
    return contents + _results(results, with_ids)


def _model_parts(message: ChatMessage, model: str, with_ids: bool) -> list[JSON]:
    native = message.native or {}
    needs_signature = not (native.get("unsigned") and native.get("model") == model)
    parts = []
    for held, fields in laid_out(message):
        if isinstance(held, Call):
            call = {"name": held.name, "args": parse_arguments(held.arguments)}
            part: JSON = {"functionCall": call | ({"id": held.id} if with_ids else {}), **fields}
            if needs_signature:
                part.setdefault("thoughtSignature", UNSIGNED)
                needs_signature = False
            parts.append(part)
        elif held is None:
            parts.append(fields)
        elif held:
            parts.append({"text": held, **fields})
    return parts


def _results(results: list[ChatMessage], with_ids: bool) -> list[JSON]:
    """One content answers all of a turn's calls and holds nothing else. Files follow it."""
    answers: list[JSON] = []
    files: list[Part] = []
    for result in results:
        call = result.answers or Call("", "")
        response = {"error" if result.is_error else "output": text_of(result.content)}
        answer = {"name": call.name, "response": response} | ({"id": call.id} if with_ids else {})
        answers.append({"functionResponse": answer})
        if attached := attachments_of(result.content):
            files += [f"From the result of {call.name}:", *attached]
    return [{"role": "user", "parts": parts} for parts in (answers, _parts(files)) if parts]


def _parts(content: Content) -> list[JSON]:
    return [
        {"text": part}
        if isinstance(part, str)
        else {"inlineData": {"mimeType": part.media_type, "data": part.base64}}
        for part in parts_of(content)
        if part
    ]
