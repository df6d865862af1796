"""Names a principal in a way that a worker and a web request agree on."""

from dataclasses import dataclass
from typing import Self
from uuid import UUID

from flask_solidloop.content import storable
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store import subjects
from flask_solidloop.store.models.oauth import OfPrincipal


@dataclass(frozen=True, slots=True)
class Owner:
    """The columns that say whose a grant or a consent is. With none set, it is the app's."""

    principal: str | None = None
    subject_type: str | None = None
    subject_id: str | None = None

    @classmethod
    def of(cls, principal: object) -> Self:
        principal = subjects.unwrap(principal)
        if subjects.is_row(principal):
            subject = subjects.identify(principal, by_key_alone=True)
            return cls(" ".join(subject), *subject)
        is_plain = isinstance(principal, str | int | UUID) and not isinstance(principal, bool)
        if is_plain and (text := str(principal)) and storable(text) == text:
            return cls(text)
        raise ConfigurationError(
            "An account is connected for a principal: a row of yours, text, a number or a UUID, "
            f"not {'None' if principal is None else f'this {type(principal).__name__}'}. Start the "
            "loop with a subject, set the agent's mcp_principal, or use OAuth(machine=True)."
        )

    @classmethod
    def stored_in(cls, row: OfPrincipal) -> Self:
        return cls(row.principal, row.subject_type, row.subject_id)
