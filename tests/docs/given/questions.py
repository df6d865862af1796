# ruff: noqa: F821

from types import SimpleNamespace

courier = SimpleNamespace(move=lambda number, day, evening: f"It comes on {day}.")


def before_block(source):
    if "pending_questions" in source:
        script(Support, call("reschedule", number=1001), "Done.")
        run_jobs()


def check():
    run_jobs()
    assert loop.tool_calls[0].result == "It comes on 2027-03-01."
