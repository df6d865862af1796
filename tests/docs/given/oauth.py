# ruff: noqa: F821

import sqlalchemy as sa

from tests.mcp.authorization_server import Tracker
from tests.mcp.host import Caller

tracker = Tracker()
sa.event.listen(db.engine, "engine_disposed", lambda _: tracker.close())
app.config["TRACKER_URL"] = tracker.url


def check():
    assert link.startswith("/connect/")
    assert app.test_client().get(link).location.startswith(f"{tracker.issuer}/authorize?")
    assert Caller(app.test_client(), "/mcp/orders", None).modern("tools/list").status_code == 401
