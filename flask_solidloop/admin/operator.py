"""Who is using the admin, what they may do, and whose loops they see."""

from collections.abc import Collection
from typing import Literal, TypeAlias, get_args
from uuid import UUID

from flask_solidloop.engine.api import inputs
from flask_solidloop.errors import ConfigurationError, did_you_mean

Right: TypeAlias = Literal["view", "approve", "control", "debug"]
RIGHTS: tuple[Right, ...] = get_args(Right)


class Operator:
    """A person who may use part of the admin. Return it from `admin_auth`.

    Args:
        name: Who it is, for the record of what they do: one of your rows, or a name.
        can: Any of "view", "approve", "control" and "debug". Every page needs "view".
        tenants: A list of the tenants whose loops they see. `None` is all loops.
    """

    def __init__(
        self,
        name: object,
        *,
        can: Collection[str] = ("view",),
        tenants: Collection[str | int | UUID] | None = None,
    ) -> None:
        self.name = name
        self.can = _rights(can)
        self.tenants = None if tenants is None else _tenants(tenants)

    def __repr__(self) -> str:
        return f"<Operator who can {', '.join(sorted(self.can)) or 'do nothing'}>"


def _rights(given: object) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set | frozenset):
        raise ConfigurationError('can= takes a list of rights, such as ["view", "approve"].')
    for name in names:
        if name not in RIGHTS:
            raise ConfigurationError(
                f"There is no right {name!r}. {did_you_mean(str(name), RIGHTS)}"
            )
    return frozenset(names)


def _tenants(given: object) -> frozenset[str]:
    """A lone value is refused: `tenants=user.tenant` would open all to a user who has none."""
    if not isinstance(given, list | tuple | set | frozenset) or any(t is None for t in given):
        raise ConfigurationError('tenants= takes a list with no None in it, such as ["acme"].')
    try:
        return frozenset(str(inputs.tenant(each)) for each in given)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"One of tenants= is no tenant: {error}") from None
