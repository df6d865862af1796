# ruff: noqa: F821

import contextlib
import tempfile
from pathlib import Path


@orders.tool(requires_approval=True)
def refund(number: int) -> str:
    db.session.get(Order, number).status = "refunded"
    return "Refunded."


def check():
    script(Support, call("refund", number=1001), "You have your money back.")
    run_jobs()
    loop.pending_approvals[0].approve()
    db.session.commit()
    run_jobs()
    db.session.get(Order, 1001).status = "shipped"
    db.session.commit()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("tests").mkdir()
        app.test_cli_runner().invoke(args=f"solidloop export {loop.id} --output tests/refund.json")
        test_the_refund_conversation(app)
