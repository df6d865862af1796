"""Reads what a customer asks to have changed. What is not a plain request changes nothing."""

import re
from dataclasses import dataclass
from typing import Any

ORDER = re.compile(r"(?<![$\d.])\b\d{4}\b(?!\s*(?:dollars|usd)\b|[.,]\d)", re.I)
ADDRESS = re.compile(r"\b(?:address|send|ship|deliver)\b[^.!?\n]*?\bto\s+(.+?)\W*$", re.I | re.M)
CLAUSE_END = re.compile(r"[.!?;,]+(?:\s|$)|\n|\b(?:and|but)\s+(?=\D)", re.I)
REQUEST = re.compile(
    r"\W*(?:(?:please|now|then|also|just|(?:can|could|would) you|give me"
    r"|i(?: want| need| would like|['\u2019]d like))\s+(?:(?:to|a|my)\s+)?)*"
    r"(refund|money back|cancel|reschedule|send|ship|deliver|change)\b(.*)",
    re.I,
)
DOUBT = re.compile(r"\b(?:no|not|never|if|unless|except)\b|n['\u2019]t\b", re.I)
RETRACTION = re.compile(r"\W*(?:please |actually )?(?:no|wait|never|do not|don['\u2019]?t)\b", re.I)
SUM = r"((?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)"
AMOUNT = re.compile(rf"\s(?:\$\s?{SUM}|{SUM}\s?(?:dollars?|usd))(?=\s|$)", re.I)
QUANTITY = re.compile(r"[\d$\u2212]|\s-|\b(?:minus|half|part|some|percent|dollars?|cents?)\b", re.I)


class UnclearAmount(Exception):
    pass


@dataclass
class Change:
    tool: str
    arguments: dict[str, Any]


def order_numbers(said: str) -> list[int]:
    return [*dict.fromkeys(map(int, ORDER.findall(without_address(said))))]


def changes(said: str) -> list[Change]:
    found: list[Change] = []
    everywhere = order_numbers(said)
    for clause in CLAUSE_END.split(without_address(said)):
        if RETRACTION.match(clause):
            found.clear()
        elif (request := REQUEST.match(clause)) and not DOUBT.search(clause):
            numbers = order_numbers(clause) or (everywhere if len(everywhere) == 1 else [])
            if change := change_for(request[1].lower(), request[2], said):
                found += [Change(change.tool, {"number": n} | change.arguments) for n in numbers]
    return found


def change_for(verb: str, rest: str, said: str) -> Change | None:
    if verb in ("refund", "money back"):
        return Change("refund", {"amount": amount_in(rest), "reason": said[:300]})
    if verb == "cancel":
        return Change("cancel_order", {})
    if verb == "reschedule":
        return Change("reschedule", {})
    address = ADDRESS.search(said)
    return Change("change_address", {"address": address[1]}) if address else None


def amount_in(text: str) -> str | None:
    """`None` if the text names no amount, which means all that is left."""
    amount = AMOUNT.search(text)
    if QUANTITY.search(ORDER.sub("", AMOUNT.sub("", text, count=1))):
        raise UnclearAmount
    if amount is None:
        return None
    dollars = (amount[1] or amount[2] or "").replace(",", "")
    if not re.fullmatch(r"\d*(\.\d\d?)?", dollars) or not dollars.strip("0."):
        raise UnclearAmount
    return dollars


def without_address(said: str) -> str:
    """A house number is not an order's."""
    return ADDRESS.sub(lambda match: said[match.start() : match.start(1)], said)
