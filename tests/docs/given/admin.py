# ruff: noqa: F821

from types import SimpleNamespace

current_user = SimpleNamespace(is_authenticated=False, is_staff=False, email="staff@example.com")
app.add_url_rule("/login", "login", lambda: "")


def check():
    browser = app.test_client()
    assert browser.get("/solidloop/").location == "/login?next=/solidloop/"
    current_user.is_authenticated = True
    assert browser.get("/solidloop/").status_code == 403
    current_user.is_staff = True
    assert current_user.email in browser.get("/solidloop/").text
