# ruff: noqa: F821

current_user.is_authenticated = current_user.is_staff = False
app.add_url_rule("/login", "login", lambda: "")


def check():
    browser = app.test_client()
    assert browser.get("/solidloop/").location == "/login?next=/solidloop/"
    current_user.is_authenticated = True
    assert browser.get("/solidloop/").status_code == 403
    current_user.is_staff = True
    assert "customer 1" in browser.get("/solidloop/").text
