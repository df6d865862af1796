"""Picks the next reply by keywords. It tells the agents apart by the tools on offer."""

import json
import re
from decimal import Decimal
from typing import Any

Calls = list[tuple[str, dict[str, Any]]]

ORDER = re.compile(r"(?<![$\d.])\b\d{4}\b")
AMOUNT = re.compile(r"\$\s*(\d[\d,]*(?:\.\d+)?)|\b(\d[\d,]*(?:\.\d+)?)\s*(?:dollars|usd)\b", re.I)
ADDRESS = re.compile(r"\b(?:address|send|ship|deliver)\b.*?\bto\s+(.+?)\W*$", re.I | re.S)
HELP = (
    "I am a rule-based stand-in, not a model. I understand “Show my orders”, “Where is order "
    "1002?”, “Refund $10 of order 1003”, “Send order 1004 to 9 Sample Road” and “Cancel order "
    "1004”."
)


def decide(messages: list[dict[str, Any]], tools: set[str]) -> str | Calls:
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    said: str = messages[last]["content"]
    rounds: list[list[str]] = []  # The results of each turn's calls, since the user spoke.
    for message in messages[last + 1 :]:
        if message["role"] == "tool":
            rounds[-1].append(message["content"])
        else:
            rounds.append([])
    return review(rounds) if "check_order" in tools else support(said, rounds)


def support(said: str, rounds: list[list[str]]) -> str | Calls:
    numbers = [int(number) for number in ORDER.findall(ADDRESS.sub(keep_order, said))]
    if not rounds:
        if numbers:
            return [("find_order", {"number": number}) for number in dict.fromkeys(numbers)]
        return [("list_orders", {})] if re.search(r"\borders\b", said, re.I) else HELP
    found = [parse(result) for result in rounds[-1]]
    if listed := found[0].get("orders"):
        return [("find_order", {"number": number}) for number in listed]
    if len(rounds) == 1 and (changes := [c for order in found for c in change(said, order)]):
        return changes
    pairs = zip(found, rounds[-1], strict=True)
    return "\n".join(describe(order) if "number" in order else text for order, text in pairs)


def keep_order(sentence: re.Match[str]) -> str:
    """Cuts the address off, since a house number is not an order's."""
    return sentence.string[sentence.start() : sentence.start(1)]


def change(said: str, order: dict[str, Any]) -> Calls:
    if "number" not in order:
        return []
    which = {"number": order["number"]}
    if re.search(r"refund|money back", said, re.I):
        asked = AMOUNT.search(said)
        left = Decimal(order["total"]) - Decimal(order["refunded"])
        amount = (asked[1] or asked[2]).replace(",", "") if asked else str(left or order["total"])
        return [("refund", {**which, "amount": amount, "reason": said[:300]})]
    if re.search(r"\bcancel\b", said, re.I):
        return [("cancel_order", which)]
    if address := ADDRESS.search(said):
        return [("change_address", {**which, "address": address[1]})]
    return []


def review(rounds: list[list[str]]) -> str | Calls:
    if not rounds:
        return [("list_orders", {})]
    numbers = parse(rounds[0][0]).get("orders", [])
    if numbers and len(rounds) == 1:
        return [("check_order", {"task": f"Check order {number}."}) for number in numbers]
    findings = [
        {"order": number, "needs_attention": "late" in note, "note": note}
        for number, note in zip(numbers, rounds[-1], strict=False)
    ]
    late = sum(finding["needs_attention"] for finding in findings)
    summary = f"Orders checked: {len(findings)}. Late: {late}."
    return json.dumps({"summary": summary, "findings": findings})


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
