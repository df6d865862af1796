"""Classifies a provider's errors as transient, permanent, or an overflow of the context."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from flask_solidloop.errors import SolidLoopError
from flask_solidloop.llm.chat import Usage
from flask_solidloop.retry_after import seconds_to_wait

_OVERFLOW = re.compile(
    r"context_length_exceeded|too_many_prompt_tokens|exceed_context_size|context_window_exceeded"
    r"|(prompt|input|messages) (is )?too long"
    r"|max(imum)? (context|prompt|model) length"
    r"|exceed\w* .{0,30}(context (window|size|length|limit)|model token limit)"
    r"|context (window|size|length) .{0,20}exceed"
    r"|input token count .{0,20}exceeds|reduce the length of the messages"
    r"|context (the )?overflow|(greater|larger|longer) than the (model.s )?context"
    r"|too large for model with|inputs. tokens \+ .max_new_tokens. must be",
    re.I,
)
_OUT_OF_CREDIT = re.compile(
    r"insufficient.(quota|balance|credits)|billing_(error|hard_limit|not_active)"
    r"|credit balance is too low|budget_exceeded",
    re.I,
)
_NO_SUCH_MODEL = re.compile(
    r"model_(not_found|decommissioned)|invalid(_model\b| model(:| name))|DeploymentNotFound"
    r"|not a valid model|No endpoints found for"
    r"|model identifier is invalid|have access to the model|reached the end of its life"
    r"|on-demand throughput isn"
    r"""|"model: |\bmodels?[ /]\S{0,100} ?(is |was |has been |does )?"""
    r"(not found|not exist|deprecated|decommissioned|retired|shut down|no longer available)",
    re.I,
)
_BLOCKED = re.compile(
    r'"(code|type)":\s*"(content_filter|\w+_policy|\w*policy_violation)"|violating our usage polic'
)
_NO_IMAGE_INPUT = re.compile(r"image input|failed to (load|decode|process) (the )?image", re.I)
_NAMES_ATTACHMENT = re.compile(
    r"(?<![a-z])(images?|pdfs?|document|multi.?modal|vision|media.type|(?<!response.)mime.?type)"
    r"(?![a-z])|file.(data|type|content)|(invalid|unsupported|input|uploaded).file|inline.?data",
    re.I,
)
# An error inside a 200 has no status of its own, so its type stands in for one.
_PERMANENT_TYPE = re.compile(
    r"invalid|authentication|permission|not_found|billing|insufficient_quota|policy|filter"
    r"|image|unsupported|mismatch",
    re.I,
)
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^<>]*>", re.I | re.S)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')


class Fault(StrEnum):
    """What kind of `ProviderError` it is, which decides whether the turn is retried."""

    TRANSIENT = "transient"
    PERMANENT = "permanent"
    OVERFLOW = "overflow"
    """The prompt does not fit the model's context window."""


class ProviderError(SolidLoopError):
    """A request to a model that brought no usable reply.

    Args:
        message: The provider's own words. They are redacted before they are stored.
        fault: Whether to retry, to fail, or to compact the history.
        status: The HTTP status, which is 200 for an error inside a stream.
        retry_after: The seconds that the provider asked us to wait.
        quirk: What `Dialect.learn` named. The request is sent again with it in `quirks`.
    """

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.PERMANENT,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        quirk: str | None = None,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.status = status
        self.retry_after = retry_after
        self.quirk = quirk
        self._discarded = DiscardedReply()


@dataclass(slots=True)
class DiscardedReply:
    """What is known from a reply that arrived, and was turned into a `ProviderError`."""

    usage: Usage | None = None
    """What it was billed for."""
    window: int | None = None
    """After an overflow, the most tokens that the context can hold."""


def discarded_reply(error: ProviderError) -> DiscardedReply:
    return error._discarded


class ModelUnavailable(ProviderError):
    """This account cannot use the model until a person acts. A fallback may still work."""


class ModelNotFound(ModelUnavailable):
    """The model is retired, misspelt or closed to this key."""


class PromptBlocked(ProviderError):
    """The provider's content filter refused the request."""


class AttachmentRefused(ProviderError):
    """The provider's refusal speaks of an image or a file."""


def cut_off() -> ProviderError:
    return ProviderError("The reply was cut off before its end.", Fault.TRANSIENT)


def http_error(status: int, headers: Mapping[str, str], body: str) -> ProviderError:
    kind, fault = _classified(status, body)
    if kind is ProviderError and fault is not Fault.OVERFLOW:
        advice = {"true": Fault.TRANSIENT, "false": Fault.PERMANENT}
        fault = advice.get(headers.get("x-should-retry", ""), fault)
    return kind(words_of(body), fault, retry_after=_retry_after(headers, body))


def reported_error(report: Any) -> ProviderError:
    """An error that arrived inside a 200."""
    error = report.get("error") or report if isinstance(report, dict) else report
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(key)) for key in ("status_code", "code", "status", "type")]
    stand_in = 400 if _PERMANENT_TYPE.search(" ".join(codes)) else 500
    status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), stand_in)
    text = json.dumps(error)
    kind, fault = _classified(status, text)
    return kind(_message(error) or text, fault, retry_after=_retry_after({}, text))


def words_of(body: str) -> str:
    """What a body says, whether it is a provider's JSON or a gateway's page."""
    with suppress(ValueError, RecursionError):
        return _message(json.loads(body)) or body
    return " ".join(html.unescape(_MARKUP.sub(" ", body[:20_000])).split())


def _message(report: Any) -> str:
    if isinstance(report, list):
        return " ".join(_message(item) or json.dumps(item) for item in report)
    if not isinstance(report, dict):
        return report if isinstance(report, str) else ""
    keys = "error", "message", "Message", "detail"
    words = next(filter(None, (_message(report.get(key)) for key in keys)), "")
    # OpenRouter says only "Provider returned error", and puts the cause beside it.
    if isinstance(metadata := report.get("metadata"), dict) and metadata.get("raw"):
        return f"{words}: {metadata['raw']}"
    return words


def _classified(status: int, body: str) -> tuple[type[ProviderError], Fault]:
    # Groq answers 400 when the model garbles a call. The next sample usually does not.
    if '"tool_use_failed"' in body:
        return ProviderError, Fault.TRANSIENT
    if status == 413 or (status != 429 and _OVERFLOW.search(body)):
        return ProviderError, Fault.OVERFLOW
    if status == 402 or _OUT_OF_CREDIT.search(body):
        return ModelUnavailable, Fault.PERMANENT
    if status in (408, 409, 429):
        return ProviderError, Fault.TRANSIENT
    if '"model_not_found"' in body or (status < 500 and _NO_SUCH_MODEL.search(body)):
        return ModelNotFound, Fault.PERMANENT
    if _BLOCKED.search(body) and "image_content_policy" not in body:
        return PromptBlocked, Fault.PERMANENT
    if (_NAMES_ATTACHMENT if status in (400, 415, 422) else _NO_IMAGE_INPUT).search(body):
        return AttachmentRefused, Fault.PERMANENT
    return ProviderError, Fault.TRANSIENT if status >= 500 else Fault.PERMANENT


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """The first wait that is named and is above zero: Azure sends 0 ms beside 1 s."""
    milliseconds = seconds_to_wait(headers.get("retry-after-ms", "")) or 0
    header = headers.get("retry-after", "")
    after = seconds_to_wait(header) if header.strip("0. ") else None  # "0" gets our own back-off.
    in_body = seconds_to_wait(match[1]) if (match := _RETRY_DELAY.search(body)) else None
    return milliseconds / 1000 or after or in_body or after
