"""Finds things in a request, whatever its dialect."""

from flask_solidloop.llm.arguments import parse_arguments
from tests.llm.recordings import walk


def history_in(body):
    return body.get("messages") or body.get("input") or body["contents"]


def texts_in(body):
    return [text for _, text in walk(body) if isinstance(text, str)]


def calls_in(history):
    """The id, name and arguments of each call, in any dialect."""
    for path, item in walk(history):
        if not isinstance(item, dict) or {"args", "input", "response"} & {*path[1:]}:
            continue
        if "function" in item and "tool_calls" in path:
            item = item["function"] | {"id": item["id"], "type": "function_call"}
        if item.get("type") == "function_call":
            arguments = parse_arguments(item["arguments"]) or {}
            yield item.get("call_id", item.get("id")), item["name"], arguments
        elif item.get("type") == "tool_use":
            yield item["id"], item["name"], item["input"]
        elif call := item.get("functionCall"):
            yield call.get("id"), call["name"], call.get("args", {})


def results_in(history):
    """The id and the text of each result."""
    for _, item in walk(history):
        if not isinstance(item, dict):
            continue
        if item.get("role") == "tool":
            yield item["tool_call_id"], text_in(item["content"])
        elif item.get("type") == "tool_result":
            yield item["tool_use_id"], text_in(item.get("content", ""))
        elif item.get("type") == "function_call_output":
            yield item["call_id"], text_in(item["output"])
        elif answer := item.get("functionResponse"):
            yield answer.get("id"), text_in(answer["response"])


def text_in(value):
    leaves = [(path, leaf) for path, leaf in walk(value) if not isinstance(leaf, dict | list)]
    return "".join(str(leaf) for path, leaf in leaves if path[-1:] not in (("type",), ("name",)))
