# ruff: noqa: F821

from types import SimpleNamespace


def _cancel(order):
    order.status = "cancelled"
    db.session.commit()


Order.customer = db.relationship(Customer)
shop = SimpleNamespace(cancel=_cancel)
_quota = iter([False, True])


def saved_reports(principal):
    return [SimpleNamespace(run=lambda: "Up.", slug="sales", title="This week's sales.")]


def is_over_quota(principal):
    return next(_quota)


def check():
    Support.mcps = [orders, Reports("reports")]
    calls = [call("find_order", number=1001), call("cancel_order", number=1001)]
    script(Support, *calls, call("sales"), call("sales"), "Done.")
    run_jobs()
    found, cancelled, sales, refused = (made.result for made in loop.tool_calls)
    assert found == '{"number": 1001, "status": "shipped", "total": "89.00"}'
    assert (cancelled, sales) == ("Cancelled.", "Up.")
    assert refused.endswith("Today's quota is used up.")
    session = loop.mcp_sessions[0]
    assert session.read_resource("orders://1001/status")["contents"][0]["text"] == "cancelled"
    assert "warm apology" in str(session.get_prompt("apologise", {"number": 1001}))
