"""Picks the next reply by keywords. It tells the agents apart by the tools on offer."""

import json
import re
from decimal import Decimal
from itertools import takewhile
from typing import Any

from demo_app.stand_in.requests import UnclearAmount, changes, order_numbers

Calls = list[tuple[str, dict[str, Any]]]

HELP = (
    "I am a rule-based stand-in, not a model. I understand:\n\n"
    "- Show my orders\n- Where is order 1002?\n- Refund $10 of order 1003\n"
    "- Reschedule order 1002\n- Send order 1004 to 9 Sample Road\n- Cancel order 1004"
)
SHOPS_SENTENCE = re.compile(r"(?:Error: )?((?:Order \d|Refunded|There is no order|This \w+ ).*)")


def decide(messages: list[dict[str, Any]], tools: set[str]) -> str | Calls:
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    said = run_of("user", messages[: last + 1])
    rounds: list[list[str]] = []  # The results of each turn's calls, since the user spoke.
    for message in messages[last + 1 :]:
        if message["role"] == "tool":
            rounds[-1].append(message["content"])
        else:
            rounds.append([])
    if "check_order" in tools:
        return review(rounds)
    reply = support("\n".join(said), rounds)
    if isinstance(reply, list):
        return reply
    # If the customer wrote while a call waited, they have yet to hear how it ended.
    untold = run_of("tool", messages[: last + 1 - len(said)])
    return "\n\n".join(filter(None, [*map(tell, untold), reply])) or HELP


def run_of(role: str, messages: list[dict[str, Any]]) -> list[str]:
    """The texts of the messages at the end that have this role."""
    return [m["content"] for m in takewhile(lambda m: m["role"] == role, messages[::-1])][::-1]


def support(said: str, rounds: list[list[str]]) -> str | Calls:
    if not rounds:
        if numbers := order_numbers(said):
            return [("find_order", {"number": number}) for number in numbers]
        return [("list_orders", {})] if re.search(r"\borders\b", said, re.I) else ""
    found = [parse(result) for result in rounds[-1]]
    if listed := found[0].get("orders"):
        return [("find_order", {"number": number}) for number in listed]
    orders = {order["number"]: order for order in found if "number" in order}
    try:
        wanted = [each for each in changes(said) if each.arguments["number"] in orders]
    except UnclearAmount:
        return "I refunded nothing, since I cannot read that amount. Write it as in $10 or $2.50."
    for change in wanted:
        if change.tool == "refund" and change.arguments["amount"] is None:
            order = orders[change.arguments["number"]]
            left = Decimal(order["total"]) - Decimal(order["refunded"])
            change.arguments["amount"] = str(left or order["total"])
    return [(each.tool, each.arguments) for each in wanted] or "\n\n".join(map(tell, rounds[-1]))


def review(rounds: list[list[str]]) -> str | Calls:
    if not rounds:
        return [("list_orders", {})]
    numbers = parse(rounds[0][0]).get("orders", [])
    if numbers and len(rounds) == 1:
        return [("check_order", {"task": f"Check order {number}."}) for number in numbers]
    findings, late, unchecked = [], 0, 0
    for number, note in zip(numbers, rounds[-1] if numbers else [], strict=True):
        is_late, is_checked = "It is late" in note, note.startswith(f"Order {number} (")
        late, unchecked = late + is_late, unchecked + (not is_checked)
        told = note if is_checked else f"Order {number} could not be checked."
        findings.append(
            {"order": number, "needs_attention": is_late or not is_checked, "note": told}
        )
    summary = f"Orders checked: {len(findings) - unchecked} of {len(findings)}. Late: {late}."
    return json.dumps({"summary": summary, "findings": findings})


def tell(result: str) -> str:
    """A result as the customer hears it. What is meant for the model or the staff is left out."""
    if "number" in (order := parse(result)):
        return describe(order)
    if "A person rejected" in result[:30]:
        return "Our staff has declined that."
    sentence = SHOPS_SENTENCE.fullmatch(result.rpartition("\n")[2])
    return sentence[1] if sentence else "Nothing was changed."


def describe(order: dict[str, Any]) -> str:
    text = "Order {number} ({item}, ${total}) is {status}.".format(**order)
    if order["late"]:
        text += f" It is late: it was due on {order['due_on']}."
    if Decimal(order["refunded"]):
        text += f" ${order['refunded']} of it has been refunded."
    return text


def parse(result: str) -> dict[str, Any]:
    """A tool's JSON, or nothing for a sentence or an error."""
    return json.loads(result) if result.startswith("{") else {}
