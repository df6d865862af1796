"""What holds of every stored loop, at every moment."""

import sqlalchemy as sa

VIOLATIONS = {
    "a closed call has one result, and an open one none": """
        SELECT c.id FROM tool_calls c LEFT JOIN messages m USING (loop_id, position)
        WHERE (c.finished_at IS NOT NULL AND NOT c.is_answer) <> coalesce(m.role = 'tool', false)
           OR m.hidden <> (SELECT hidden FROM messages WHERE id = c.message_id)""",
    "a result has a call": """
        SELECT m.id FROM messages m LEFT JOIN tool_calls c USING (loop_id, position)
        WHERE m.role = 'tool' AND c.id IS NULL""",
    "results follow their calls directly": """
        SELECT c.id FROM tool_calls c JOIN messages a ON a.id = c.message_id
        WHERE NOT c.is_answer AND a.hidden_in_revision IS NULL AND (a.hidden OR EXISTS (
            SELECT FROM messages m WHERE m.loop_id = c.loop_id AND NOT m.hidden
            AND m.role <> 'tool' AND m.position > a.position
            AND (m.position < c.position OR c.finished_at IS NULL)))""",
    "the model never answers itself": """
        SELECT id FROM (
            SELECT id, role, lag(CASE WHEN native->>'paused' IS NULL THEN role ELSE 'paused' END)
                OVER (PARTITION BY loop_id ORDER BY position) AS before
            FROM messages WHERE NOT hidden AND NOT meta ? 'refuses_input') AS history
        WHERE role = 'assistant' AND coalesce(before, 'assistant') = 'assistant'""",
    "a loop knows its open calls": """
        SELECT id FROM loops l WHERE open_calls <>
            (SELECT count(*) FROM tool_calls WHERE loop_id = l.id AND finished_at IS NULL)""",
    "counters are the sums of the messages": """
        SELECT l.id FROM loops l, LATERAL (
            SELECT coalesce(sum(tokens_prompt), 0) AS prompt, sum(cost) AS cost,
                   coalesce(sum(tokens_completion), 0) AS completion,
                   coalesce(sum(tokens_cached), 0) AS cached,
                   count(*) FILTER (WHERE role = 'assistant' AND status = 'completed'
                       AND NOT is_checkpoint AND NOT meta ? 'refuses_input') AS steps
            FROM messages WHERE loop_id = l.id) m
        WHERE (l.tokens_prompt, l.tokens_completion, l.tokens_cached)
              <> (m.prompt, m.completion, m.cached)
           OR (NOT l.unpriced AND l.cost IS DISTINCT FROM m.cost)
           OR (l.forked_from_id IS NULL AND l.steps <> m.steps)""",
    "only a claimed turn has a streaming message": """
        SELECT m.id FROM messages m JOIN loops l ON l.id = m.loop_id
        WHERE m.status = 'streaming' AND (l.claim IS NULL OR l.draft_id <> m.id)""",
    "a completed loop has answered all that was delivered": """
        SELECT id FROM loops l WHERE status = 'completed' AND 'assistant' <> (
            SELECT role FROM messages WHERE loop_id = l.id AND NOT hidden
            ORDER BY position DESC LIMIT 1)""",
    "a message to come has a job to deliver it": """
        SELECT id FROM loops l WHERE status IN ('completed', 'stopped') AND NOT frozen
        AND job_id IS NULL
        AND EXISTS (SELECT FROM messages WHERE loop_id = l.id AND status = 'pending')""",
    "a busy loop has a claim or a job": """
        SELECT id FROM loops l
        WHERE (status IN ('queued', 'running') OR waiting_for IN ('retry', 'schedule'))
        AND claim IS NULL AND job_id IS NULL AND NOT EXISTS (
            SELECT FROM tool_calls
            WHERE loop_id = l.id AND (claim IS NOT NULL OR job_id IS NOT NULL))""",
    "a call waits only for a child that has not ended": """
        SELECT c.id FROM tool_calls c LEFT JOIN loops child ON child.id = c.child_id
        WHERE c.status = 'delegated' AND (child.id IS NULL OR child.finished_at IS NOT NULL)""",
}


def check_invariants(connection):
    connection.exec_driver_sql("SET LOCAL search_path = solid_loop")
    for rule, violations in VIOLATIONS.items():
        ids = connection.scalars(sa.text(violations)).all()
        assert not ids, f"Rows {ids} break the rule that {rule}."


def check_ledger(connection):
    """Each message's charges add up to it. It holds until a loop is deleted."""
    amounts = "tokens_prompt", "tokens_completion", "tokens_cached", "tokens_cache_write", "cost"
    sums = ", ".join(f"sum({name}) AS {name}" for name in amounts)
    differs = " OR ".join(f"coalesce(m.{name}, 0) <> coalesce(c.{name}, 0)" for name in amounts)
    query = f"""
        SELECT coalesce(m.id, c.message_id) FROM solid_loop.messages m FULL JOIN (
            SELECT message_id, {sums} FROM solid_loop.charges GROUP BY message_id
        ) c ON c.message_id = m.id WHERE {differs}"""
    ids = connection.scalars(sa.text(query)).all()
    assert not ids, f"The ledger differs from the messages {ids}."
