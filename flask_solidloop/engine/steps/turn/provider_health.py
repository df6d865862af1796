"""One turn's part in the fleet's knowledge of outages: it asks first, and reports afterwards."""

import re
import time
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import Any

import sqlalchemy as sa

from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.throttling import outages
from flask_solidloop.engine.throttling.outages import Down
from flask_solidloop.llm.chat import Reply
from flask_solidloop.llm.provider import Provider, address_of, key_of
from flask_solidloop.llm.provider_errors import Fault, ProviderError
from flask_solidloop.store.queries.rows import LoopRow

_CREDENTIAL = re.compile("auth|key|token", re.I)
"""Other headers, such as a trace's id, may differ for each request."""


class ProviderHealth:
    """For one request. Providers are the same if their address, model and credentials are."""

    def __init__(self, step: Step[LoopRow, Any], provider: Provider, headers: dict[str, str]):
        self._step, self._runtime, self._provider = step, step.runtime, provider
        self._headers, self._sent_at = headers, time.monotonic()

    def admit(self, *, has_fallback: bool) -> Down | None:
        if not self._is_troubled():
            return None
        down = outages.admit(self._runtime, self._key, has_fallback=has_fallback)
        self._sent_at = time.monotonic()
        return down

    def report(self, end: Reply | ProviderError) -> Down | None:
        """Returns the outage that an error is part of. A report that fails costs no reply."""
        if self._step.cancelled:
            return None
        with suppress(sa.exc.SQLAlchemyError, ProviderError):
            if isinstance(end, ProviderError) and end.fault is Fault.TRANSIENT:
                label = f"{self._provider.model} at {address_of(self._provider).hostname}"
                hold = end.retry_after if end.status == 429 else None
                return outages.note_failure(
                    self._runtime, self._key, label, self._step.loop.id, hold
                )
            if self._is_troubled():
                outages.note_answer(self._runtime, self._key, time.monotonic() - self._sent_at)
        return None

    def _is_troubled(self) -> bool:
        troubled = self._runtime.throttling.troubled_providers
        return bool(troubled) and self._key in troubled

    @cached_property
    def _key(self) -> str:
        provider = self._provider
        is_scripted = self._runtime.transport_of(self._step.loop.agent) is not None
        api_key = key_of(provider, required=False, is_scripted=is_scripted)
        given = sorted(pair for pair in self._headers.items() if _CREDENTIAL.search(pair[0]))
        identity = address_of(provider).geturl(), provider.model, api_key, given
        return sha256(repr(identity).encode()).hexdigest()
