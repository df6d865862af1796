"""Sorts what providers report into faults that pass, faults that stay, and a full context."""

from __future__ import annotations

import html
import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

from flask_solidloop.errors import SolidLoopError

_OVERFLOW = re.compile(
    r"context_length_exceeded|too_many_prompt_tokens|exceed_context_size|context_window_exceeded"
    r"|(prompt|input|messages) (is )?too long"
    r"|max(imum)? (context|prompt|model) length"
    r"|exceed\w* .{0,30}(context (window|size|length|limit)|model token limit)"
    r"|context (window|size|length) .{0,20}exceed"
    r"|input token count .{0,20}exceeds|reduce the length of the messages",
    re.I,
)
# An error inside a 200 has no status of its own, so its type stands in for one.
_PERMANENT_TYPE = re.compile(
    r"invalid|authentication|permission|not_found|billing|insufficient_quota|policy|filter", re.I
)
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^<>]*>", re.I | re.S)
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([\d.]+)s"')


class Fault(StrEnum):
    TRANSIENT = "transient"
    PERMANENT = "permanent"
    OVERFLOW = "overflow"
    """The prompt does not fit the model's context window."""


class ProviderError(SolidLoopError):
    """A request that brought no reply. Its text has the provider's own words, redacted."""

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
        """The HTTP status, which is 200 for an error inside a stream."""
        self.retry_after = retry_after
        """The seconds that the provider asked us to wait."""
        self.quirk = quirk
        """What the refusal taught us. With it in `request.quirks`, a retry may succeed."""


def cut_off() -> ProviderError:
    return ProviderError("The reply was cut off before its end.", Fault.TRANSIENT)


def http_error(status: int, headers: Mapping[str, str], body: str) -> ProviderError:
    fault = _fault(status, body)
    if fault is not Fault.OVERFLOW:
        advice = {"true": Fault.TRANSIENT, "false": Fault.PERMANENT}
        fault = advice.get(headers.get("x-should-retry", ""), fault)
    return ProviderError(words_of(body), fault, retry_after=_retry_after(headers, body))


def reported_error(report: Any) -> ProviderError:
    """An error that arrived inside a 200."""
    error = report.get("error") or report if isinstance(report, dict) else report
    fields = error if isinstance(error, dict) else {}
    codes = [str(fields.get(key)) for key in ("status_code", "code", "status", "type")]
    stand_in = 400 if _PERMANENT_TYPE.search(" ".join(codes)) else 500
    status = next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), stand_in)
    text = json.dumps(error)
    return ProviderError(
        _message(error) or text, _fault(status, text), retry_after=_retry_after({}, text)
    )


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
    words = next(
        filter(None, (_message(report.get(k)) for k in ("error", "message", "detail"))), ""
    )
    # OpenRouter says only "Provider returned error", and puts the cause beside it.
    if isinstance(metadata := report.get("metadata"), dict) and metadata.get("raw"):
        return f"{words}: {metadata['raw']}"
    return words


def _fault(status: int, body: str) -> Fault:
    if status == 413 or (status != 429 and _OVERFLOW.search(body)):
        return Fault.OVERFLOW
    # Groq answers 400 when the model garbles a call. The next sample usually does not.
    if status in (408, 409, 429) or status >= 500 or '"tool_use_failed"' in body:
        return Fault.TRANSIENT
    return Fault.PERMANENT


def _retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """The first wait that is named and is above zero: Azure sends 0 ms beside 1 s."""
    after = headers.get("retry-after", "")
    in_body = match[1] if (match := _RETRY_DELAY.search(body)) else ""
    for text, unit in (headers.get("retry-after-ms", ""), 0.001), (after, 1), (in_body, 1):
        with suppress(ValueError):
            if 0 < (seconds := float(text) * unit) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    return None
