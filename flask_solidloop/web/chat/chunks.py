"""Turns the steps of an answer into the chunks that bring a client's copy of it up to date."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from flask_solidloop.mcp.protocol import Json

_TEXTS = ("reasoning", "text")


class ClientCopy:
    """The assistant's message as the client has it. A client can take back only its last step."""

    def __init__(self, posted_parts: list[Json]) -> None:
        self._steps: list[dict[str, Json]] = []
        self._open: dict[str, str] = {}
        """By kind: the id of the last step's text that is still coming."""
        self._ids = map(str, count())
        for part in posted_parts:
            if part.get("type") == "step-start":
                self._steps.append({})
            elif self._steps:
                self._steps[-1][_key(part)] = part

    def update(self, steps: list[list[Json]]) -> Iterator[Json]:
        last = len(self._steps) - 1
        if last >= 0 and not self._leads_to(steps[last] if last < len(steps) else []):
            self._steps[last], self._open = {}, {}
            yield {"type": "reset-step"}
        for index, step in enumerate(steps):
            if index == len(self._steps):
                yield from [{"type": "finish-step"}] * bool(index) + [{"type": "start-step"}]
                self._steps.append({})
            had, is_last = self._steps[index], index == len(self._steps) - 1
            for part in step:
                old = had.get(_key(part))
                if old != part and (is_last or (old and "toolCallId" in part)):
                    yield from self._change(old, part)
                    had[_key(part)] = part

    def _leads_to(self, step: list[Json]) -> bool:
        """Whether the last step can become this one by additions alone."""
        new = {_key(part): part for part in step}
        return all(
            key in new and (key not in _TEXTS or self._continues(key, part, new[key]))
            for key, part in self._steps[-1].items()
        )

    def _continues(self, kind: str, old: Json, new: Json) -> bool:
        if kind in self._open:
            return bool(new["text"].startswith(old["text"]))
        return (old.get("text"), old.get("state")) == (new["text"], "done")

    def _change(self, old: Json | None, part: Json) -> Iterator[Json]:
        if (kind := part["type"]) in _TEXTS:
            yield from self._write(kind, old, part)
        elif "toolCallId" in part:
            yield from _tool_chunks(part)
        elif old is None:
            yield part

    def _write(self, kind: str, old: Json | None, part: Json) -> Iterator[Json]:
        if old is None:
            self._open[kind] = next(self._ids)
            yield {"type": f"{kind}-start", "id": self._open[kind]}
        if kind not in self._open:
            return
        if delta := part["text"][len(old["text"]) if old else 0 :]:
            yield {"type": f"{kind}-delta", "id": self._open[kind], "delta": delta}
        if part["state"] == "done":
            yield {"type": f"{kind}-end", "id": self._open.pop(kind)}


def _tool_chunks(part: Json) -> Iterator[Json]:
    which: dict[str, Any] = {"toolCallId": part["toolCallId"]}
    call = {"toolName": part["type"].removeprefix("tool-"), "input": part["input"]}
    yield (
        {"type": "tool-input-available", "providerExecuted": part["providerExecuted"]}
        | which
        | call
    )
    if approval := part.get("approval"):
        reason = {"reason": approval["requestReason"]} if "requestReason" in approval else {}
        yield {"type": "tool-approval-request", "approvalId": approval["id"]} | which | reason
    if part["state"] == "output-denied":
        yield {
            "type": "tool-approval-response",
            "approvalId": part["approval"]["id"],
            "approved": False,
        }
    if part["state"].startswith("output-"):
        result = {name: part[name] for name in ("output", "errorText") if name in part}
        yield {"type": f"tool-{part['state']}"} | which | result


def _key(part: Json) -> str:
    return str(next((part[k] for k in ("toolCallId", "sourceId", "url", "type") if k in part), ""))
