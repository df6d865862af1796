"""Finds the step that kills its worker, without blaming those that only ran beside it.

A step that was running at two deaths is a suspect, and a worker runs one suspect at a time. So each
further death has only one suspect. After one death, as from an ordinary kill, nothing waits.
"""

import random

from flask_solidloop.config import Settings
from flask_solidloop.store.queries.rows import WorkRow

DEATHS_OF_A_SUSPECT = 2


def is_suspect(row: WorkRow) -> bool:
    return row.deaths >= DEATHS_OF_A_SUSPECT


def tries_left(row: WorkRow, settings: Settings) -> int:
    """How many more deaths it takes to convict the step."""
    return DEATHS_OF_A_SUSPECT + settings.max_reclaims - row.deaths


def delay_after_death(row: WorkRow) -> float:
    """Seconds. A suspect waits, so that the steps that died with it can finish before it runs."""
    return 2.0 ** min(row.deaths - DEATHS_OF_A_SUSPECT, 4) if is_suspect(row) else 0


def delay_behind_another() -> float:
    """Seconds until a suspect asks again, when the worker is running another."""
    return random.uniform(1, 5)
