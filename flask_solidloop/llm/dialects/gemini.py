"""Google's generateContent, on AI Studio and on Vertex."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from urllib.parse import quote

from flask_solidloop.content import Attachment, Content, Part, attachments_of, parts_of, text_of
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call, ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, Dialect, OnText, Target
from flask_solidloop.llm.dialects import gemini_reply
from flask_solidloop.llm.dialects.fields import is_versioned
from flask_solidloop.llm.dialects.layout import laid_out

# What Google takes in place of a signature, on a call that another model made.
VERTEX_STAND_IN = base64.b64encode(b"skip_thought_signature_validator").decode()
STUDIO_STAND_IN = base64.b64encode(b"context_engineering_is_the_way_to_go").decode()


class Gemini(Dialect):
    name = "gemini"
    base_url = "https://generativelanguage.googleapis.com"
    base_url_variable = "GOOGLE_GEMINI_BASE_URL"
    key_variables = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    structured_output = True

    def url(self, target: Target) -> str:
        base_url, vertex = target.base_url.removesuffix("/models"), _is_vertex(target)
        if not is_versioned(base_url):
            base_url += "/v1" if vertex else "/v1beta"
        if vertex and "/publishers/" not in base_url:
            base_url += "/publishers/google"
        method = "streamGenerateContent?alt=sse" if target.stream else "generateContent"
        model = quote(target.model.removeprefix("models/"), safe="@")
        return f"{base_url}/models/{model}:{method}"

    def headers(self, target: Target, api_key: str | None) -> dict[str, str]:
        # A Vertex project takes OAuth tokens, and API keys too, which Google's prefixes give away.
        if not api_key or (
            "/projects/" in target.base_url and not api_key.startswith(("AIza", "AQ."))
        ):
            return super().headers(target, api_key)
        return {"x-goog-api-key": api_key}

    def encode(self, request: ModelRequest, target: Target) -> JSON:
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
            # Without it, Google refuses its own tools beside ours. Vertex has no such field.
            may_mix = not _is_vertex(target) and "no_server_tool_parts" not in request.quirks
            if request.params.get("tools") and may_mix:
                body["toolConfig"] = {"includeServerSideToolInvocations": True}
        if request.output_schema is not None:
            body["generationConfig"] = {
                "responseMimeType": "application/json",
                "responseJsonSchema": request.output_schema,
            }
        body["contents"] = _contents(request, target)
        return body

    def decode(self, body: JSON) -> Reply:
        return gemini_reply.read_body(body)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return gemini_reply.read_stream(events, on_text)

    def learn(self, refusal: str, request: ModelRequest) -> str | None:
        is_refused = re.search(
            r"include.?server.?side|tool call context circulation", refusal, re.I
        )
        return "no_server_tool_parts" if is_refused else None


def _is_vertex(target: Target) -> bool:
    return "aiplatform." in target.base_url or "/projects/" in target.base_url


def _contents(request: ModelRequest, target: Target) -> list[JSON]:
    contents: list[JSON] = []
    results: list[ChatMessage] = []
    with_ids = False
    for message in request.messages:
        if message.role == "tool":
            results.append(message)
            continue
        contents += _results(results, with_ids)
        results = []
        if message.role == "assistant":
            # Ids go back only where Gemini gave them. Without them it pairs results by order.
            with_ids = bool(message.native and message.native.get("ids"))
            parts = _model_parts(message, target, with_ids, "sign_all_calls" in request.quirks)
            contents.append({"role": "model", "parts": parts})
        elif parts := _parts(message.content):
            contents.append({"role": "user", "parts": parts})
    return contents + _results(results, with_ids)


def _model_parts(
    message: ChatMessage, target: Target, with_ids: bool, sign_all: bool
) -> list[JSON]:
    native = message.native or {}
    needs_signature = sign_all or not (
        native.get("unsigned") and native.get("model") == target.model
    )
    parts = []
    for held, fields in laid_out(message):
        if isinstance(held, Call):
            call = {"name": held.name, "args": parse_arguments(held.arguments)}
            part: JSON = {"functionCall": call | ({"id": held.id} if with_ids else {}), **fields}
            if needs_signature:
                stand_in = VERTEX_STAND_IN if _is_vertex(target) else STUDIO_STAND_IN
                part.setdefault("thoughtSignature", stand_in)
                needs_signature = sign_all
            parts.append(part)
        elif held is None:
            parts.append(fields)
        elif isinstance(held, Attachment):
            parts.append(
                {"inlineData": {"mimeType": held.media_type, "data": held.base64}} | fields
            )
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
