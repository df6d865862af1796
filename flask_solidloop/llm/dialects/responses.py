"""OpenAI's Responses API, used statelessly: the history is ours, so the provider keeps none."""

from __future__ import annotations

import re
from collections.abc import Iterator

from flask_solidloop.content import Attachment, Content, Image, Part, attachments_of, text_of
from flask_solidloop.llm.chat import Call, ChatMessage, ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, Dialect, OnText, Target
from flask_solidloop.llm.dialects import responses_reply
from flask_solidloop.llm.dialects.fields import data_url, filename, marked, openai_url
from flask_solidloop.llm.dialects.layout import laid_out

_REFUSES_INCLUDE = re.compile(r"encrypted content is not supported|['\"`]include\b", re.I)


class OpenAIResponses(Dialect):
    name = "openai_responses"
    base_url = "https://api.openai.com/v1"
    base_url_variable = "OPENAI_BASE_URL"
    key_variables = ("OPENAI_API_KEY",)
    structured_output = True

    def url(self, target: Target) -> str:
        return openai_url(target.base_url, "/responses")

    def encode(self, request: ModelRequest, target: Target) -> JSON:
        body: JSON = {"model": target.model, "stream": target.stream, "store": False}
        if "no_include" not in request.quirks:
            body["include"] = ["reasoning.encrypted_content"]
            if any(
                tool.get("type") == "code_interpreter" for tool in request.params.get("tools") or ()
            ):
                body["include"].append("code_interpreter_call.outputs")
        if request.system:
            body["instructions"] = request.system
        if request.tools:
            # Strict is the default here, and would make every optional parameter required.
            body["tools"] = [
                {
                    "type": "function",
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                    "strict": False,
                }
                for tool in request.tools
            ]
        if request.output_schema is not None:
            schema = {"name": "output", "schema": request.output_schema, "strict": False}
            body["text"] = {"format": {"type": "json_schema", **schema}}
        body["input"] = [item for message in request.messages for item in _items(message)]
        return body

    def decode(self, body: JSON) -> Reply:
        return responses_reply.read_body(body)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return responses_reply.read_stream(events, on_text)

    def learn(self, refusal: str, request: ModelRequest) -> str | None:
        return "no_include" if _REFUSES_INCLUDE.search(refusal) else None


def _items(message: ChatMessage) -> list[JSON]:
    if message.role == "assistant":
        return _output_items(message)
    content = _content(message.content)
    if message.answers is None:
        return [{"role": "user", "content": content}]
    if isinstance(content, str):
        content = marked(message, content)
    elif message.is_error:
        content.insert(0, _part("Error:"))
    return [{"type": "function_call_output", "call_id": message.answers.id, "output": content}]


def _output_items(message: ChatMessage) -> list[JSON]:
    items: list[JSON] = []
    # A reasoning item is refused without the item that followed it, so it waits for that one.
    waiting: list[JSON] = []
    for held, fields in laid_out(message):
        if held is None and fields["type"] == "reasoning":
            waiting.append(fields)
            continue
        if held is None:
            items += [*waiting, fields]
        elif isinstance(held, Attachment):
            items += [*waiting, fields | {"result": held.base64}]
        elif isinstance(held, Call):
            call = {"call_id": held.id, "name": held.name, "arguments": held.arguments}
            items += [*waiting, {"type": "function_call", **fields, **call}]
        elif held:
            phase = message.native and message.native.get("phase")
            items += [*waiting, _message(held, fields or ({"phase": phase} if phase else {}))]
        waiting = []
    return items


def _message(text: str, fields: JSON) -> JSON:
    item = {"type": "message", "role": "assistant", **fields}
    if "id" not in fields:
        return item | {"content": text}
    part = {"type": "output_text", "text": text, "annotations": []}
    return item | {"status": "completed", "content": [part]}


def _content(content: Content) -> str | list[JSON]:
    return [_part(part) for part in content] if attachments_of(content) else text_of(content)


def _part(part: Part) -> JSON:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
    return {"type": "input_file", "filename": filename(part), "file_data": data_url(part)}
