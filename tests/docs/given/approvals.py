# ruff: noqa: F821

from types import SimpleNamespace

told = []
notify_the_desk = told.append
payments = SimpleNamespace(refund=lambda number, dollars, idempotency_key: f"Refunded ${dollars}.")
courier = SimpleNamespace(book=lambda *_, **__: None)


def before_block(source):
    global loop
    if "pending_approvals" in source:
        loop.stop()
        script(Support, [call("refund", number=1001, dollars=n) for n in (89, 890)], "Done.")
        loop = Support.start("Refund my order.")
        db.session.commit()
        run_jobs()


def check():
    run_jobs()
    assert [made.status for made in loop.tool_calls] == ["completed", "rejected"]
    assert loop.tool_calls[0].result.endswith("Refunded $60.")
    assert len(told) == 2
