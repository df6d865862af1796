# ruff: noqa: F821


def check():
    browser = app.test_client()
    assert '"text": "OK."' in browser.get(f"/chats/{loop.id}/stream").text
    anothers = Support.start("Hello")
    db.session.commit()
    assert browser.get(f"/chats/{anothers.id}/stream").status_code == 404
