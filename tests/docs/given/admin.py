# ruff: noqa: F821

current_user.is_authenticated = current_user.is_staff = False
current_user.partner_of = None
app.add_url_rule("/login", "login", lambda: "")


def check():
    browser = app.test_client()
    assert browser.get("/solidloop/").location == "/login?next=/solidloop/"
    current_user.is_authenticated = True
    assert browser.get("/solidloop/").status_code == 403
    current_user.partner_of = "acme"
    assert browser.get(f"/solidloop/loops/{loop.id}").status_code == 404
    current_user.is_staff = True
    assert "customer 1" in browser.get("/solidloop/").text
