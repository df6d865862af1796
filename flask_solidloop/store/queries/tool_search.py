"""Searches a loop's deferred tools, with PostgreSQL's full-text search."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.mcp.offers import DEFERRED_KEY

_DEFERRED = f"""
    SELECT tools.*, sessions.name AS server FROM solid_loop.mcp_tools tools
    JOIN solid_loop.mcp_sessions sessions ON sessions.id = tools.session_id
    WHERE loop_id = :loop AND annotations ->> '{DEFERRED_KEY}' = 'true'"""


def _words(text: str) -> str:
    """SQL for the stems of a text, with `createIssue` and `issues/create` split into words."""
    split = rf"regexp_replace(left({text}, 10000), '([a-z])([A-Z])', '\1 \2', 'g')"
    return f"to_tsvector('english', translate({split}, '_./-', '    '))"


# A word counts for more the fewer tools have it, and three times in a name. A name that the query
# spells out comes first, and of equal matches the one with the shorter name.
_BEST = sa.text(f"""
    WITH tools AS MATERIALIZED (
        SELECT *, tsvector_to_array({_words("name")}) AS in_name,
            tsvector_to_array({_words("server || ' ' || description")}) AS in_text,
            name = ANY (regexp_split_to_array(:query, '[\\s,"''`]+')) AS is_named
        FROM ({_DEFERRED}) deferred),
    hits AS (
        SELECT id, (1 + 2 * (word = ANY (in_name))::int) * ln(
            1 + (SELECT count(*) FROM tools)::float / count(*) OVER (PARTITION BY word)) AS weight
        FROM tools, unnest(tsvector_to_array({_words(":query")})) word
        WHERE word = ANY (in_name || in_text))
    SELECT name, description, input_schema
    FROM tools LEFT JOIN (SELECT id, sum(weight) AS score FROM hits GROUP BY id) scores USING (id)
    WHERE is_named OR score > 0
    ORDER BY is_named AND (cardinality(in_name) > 1 OR name = trim(:query)) DESC,
        score DESC NULLS LAST, cardinality(in_name), id
    LIMIT :count""")


def best(session: Session, loop_id: int, query: str, count: int) -> list[dict[str, Any]]:
    found = session.connection().execute(_BEST, {"loop": loop_id, "query": query, "count": count})
    return [dict(row) for row in found.mappings()]


def names(session: Session, loop_id: int) -> list[str]:
    listed = sa.text(f"SELECT name FROM ({_DEFERRED}) deferred ORDER BY id")
    return list(session.connection().scalars(listed, {"loop": loop_id}))
