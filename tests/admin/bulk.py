"""Writes finished loops straight into the tables, for when there have to be many."""

_FILL = """
WITH loops AS (
    INSERT INTO solid_loop.loops (agent, status, steps, subject_type, subject_id, finished_at)
    SELECT 'Support', 'completed', :turns, 'customer', n % 1000, now()
    FROM generate_series(1, :loops) AS n RETURNING id
), messages AS (
    INSERT INTO solid_loop.messages (loop_id, position, role, status, text, duration, cost)
    SELECT id, n, CASE WHEN n = 0 THEN 'user' WHEN n % 2 = 1 THEN 'assistant' ELSE 'tool' END,
           'completed', 'Message ' || n, nullif(n % 2, 0) * 2, nullif(n % 2, 0) * 0.01
    FROM loops, generate_series(0, 2 * :turns) AS n ORDER BY id, n
    RETURNING id, loop_id, position, role
), calls AS (
    INSERT INTO solid_loop.tool_calls (loop_id, message_id, position, call_id, name, raw_arguments,
                                       status, idempotency_key, attempts, started_at, finished_at)
    SELECT loop_id, id, position + 1, id, 'look', '{}', 'completed', gen_random_uuid(), 1,
           now(), now()
    FROM messages WHERE role = 'assistant'
), events AS (
    INSERT INTO solid_loop.events (kind, label, loop_id, message_id, method, url, duration,
                                   request_headers, response_headers, request_change, response_body)
    SELECT 'model', 'test', loop_id, id, 'POST', 'http://model.test', 1, '{}', '{}', '{}', '{}'
    FROM messages
), servers AS (
    INSERT INTO solid_loop.mcp_sessions (loop_id, name, transport, era, protocol_version)
    SELECT id, 'shop', 'in_process', 'legacy', '2025-11-25' FROM loops
)
INSERT INTO solid_loop.mcp_inbound_sessions (digest, toolset, by, protocol_version)
SELECT id, 'shop', 'bearer_token', '2025-11-25' FROM loops"""


def fill(sql, *, loops, turns):
    """Each turn takes 2 s, costs a cent and makes one call."""
    sql(_FILL, loops=loops, turns=turns)
