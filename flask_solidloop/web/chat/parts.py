"""A reply and its calls as the parts of a UI message, with only what the customer may see."""

from collections.abc import Iterator
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.question_form import fields_of
from flask_solidloop.store.states import CallStatus
from flask_solidloop.web.chat.options import ChatOptions

ASK = "ask"
"""A question is the part of a tool by this name, which the client runs."""


def question_id(call_id: int, number: int, message: str) -> str:
    """It names the very words, so that a repeated POST answers no other question."""
    return f"ask-{call_id}-{number}-{_digest(message)}"


def approval_id(call_id: int, arguments: str | None, preview: str | None) -> str:
    return f"approve-{call_id}-{_digest(repr((arguments, preview)))}"


def text_parts(reasoning: str, text: str, state: str = "done") -> list[Json]:
    texts = {"reasoning": reasoning, "text": text}
    return [{"type": kind, "text": each, "state": state} for kind, each in texts.items() if each]


def file_url(chat_url: str, message_id: int, number: int) -> str:
    return f"{chat_url}/files/{message_id}/{number}"


def file_parts(message: Any, chat_url: str) -> list[Json]:
    files = [part for part in message.parts or () if not isinstance(part, str)]
    return [
        {"type": "file", "mediaType": file["media_type"], "url": file_url(chat_url, message.id, n)}
        | ({"filename": file["name"]} if file.get("name") else {})
        for n, file in enumerate(files)
    ]


def reply_parts(reply: Any, options: ChatOptions, chat_url: str) -> list[Json]:
    shows_reasoning = "reasoning" in options.include and reply.passed_check is None
    reasoning = reply.reasoning if shows_reasoning else ""
    if reply.passed_check is False or not options.include & {"text", "answers"}:
        return text_parts(reasoning, "")
    return [*text_parts(reasoning, reply.text), *_sources(reply), *file_parts(reply, chat_url)]


def call_parts(call: Any, options: ChatOptions) -> Iterator[Json]:
    shows_all = "tools" in options.include and call.is_own
    was_up_for_approval = call.filled_arguments is not None
    is_customers = call.name in options.approvals and was_up_for_approval
    if shows_all or is_customers:
        yield _tool_part(call, shows_all, is_customers)
    answers = call.answers or []
    for number, given in enumerate(answers):
        part = _question_part(call.id, number, {"message": given["message"]})
        if "value" in given:
            yield part | {"state": "output-available", "output": given["value"]}
        else:
            yield part | {"state": "output-error", "errorText": "It was not answered."}
    if call.question:
        fields = [asdict(field) for field in fields_of(call.question["schema"])]
        part = _question_part(call.id, len(answers), call.question | {"fields": fields})
        yield part | {"state": "input-available", "providerExecuted": False}


def _question_part(call_id: int, number: int, question: Json) -> Json:
    # A client posts a finished part again, unless it is marked as the server's.
    part_id = question_id(call_id, number, question["message"])
    return {
        "type": f"tool-{ASK}",
        "toolCallId": part_id,
        "input": question,
        "providerExecuted": True,
    }


def _tool_part(call: Any, shows_result: bool, is_customers: bool) -> Json:
    part = {"type": f"tool-{call.name}", "toolCallId": f"call-{call.id}", "providerExecuted": True}
    part["input"] = parse_arguments(call.filled_arguments or call.raw_arguments) or {}
    approval: Json = {"id": approval_id(call.id, call.filled_arguments, call.preview)}
    if call.status is CallStatus.AWAITING_APPROVAL and is_customers:
        approval |= {"requestReason": call.preview} if call.preview else {}
        return part | {"state": "approval-requested", "approval": approval}
    if call.status.is_open:
        return part | {"state": "input-available"}
    if call.status is CallStatus.REJECTED and is_customers:
        return part | {"state": "output-denied", "approval": approval | {"approved": False}}
    if call.status is CallStatus.COMPLETED:
        return part | {"state": "output-available", "output": call.result if shows_result else None}
    return part | {"state": "output-error", "errorText": call.result if shows_result else "Failed."}


def _sources(reply: Any) -> list[Json]:
    """Each once. An address of any other scheme could run a script in the client's link."""
    sources: dict[str, Json] = {}
    for cited in reply.citations or ():
        url, title = cited.get("url") or "", cited.get("title")
        if url.lower().startswith(("https://", "http://")):
            sources.setdefault(url, {"type": "source-url", "url": url, "title": title or url})
        elif title:
            document = {"type": "source-document", "mediaType": "text/plain", "title": title}
            sources.setdefault(title, document)
    return [part | {"sourceId": f"{reply.id}-{n}"} for n, part in enumerate(sources.values())]


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]
