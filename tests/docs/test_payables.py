"""Follows docs/payables.md, with a real worker."""

import importlib
import json
import sys
from email.message import EmailMessage

import pytest

from flask_solidloop import Loop
from flask_solidloop.testing import call
from tests.docs.pages import save_files
from tests.harness.processes import Workers

pytestmark = pytest.mark.slow

BANK = """
def transfer(iban, amount, idempotency_key):
    with open(__file__ + ".log", "a") as log:
        print(iban, amount, file=log)
    return "Sent."
"""


@pytest.fixture
def shop(solidloop_database, model, tmp_path, monkeypatch):
    save_files("docs/payables.md", tmp_path)
    (tmp_path / "bank.py").write_text(BANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    config = {"MODEL_URL": model.url, "MAIL_SECRET": "only-for-tests"}
    with Workers("app", solidloop_database, tmp_path, **config) as workers:
        for name in (name for name in workers.env if name.startswith("FLASK_")):
            monkeypatch.setenv(name, workers.env[name])
        shop = importlib.import_module("app")
        with shop.app.app_context():
            shop.db.create_all()
            workers.ready()
            yield shop
            shop.db.session.remove()
            shop.db.engine.dispose()
    del sys.modules["app"], sys.modules["bank"]


def post(shop, number, text):
    mail = EmailMessage()
    mail["From"], mail["Subject"] = "Billing <Billing@vendor.example>", "Invoice"
    mail["Message-ID"] = f"<{number}@vendor.example>"
    mail.set_content(text)
    mail.add_attachment(b"%PDF-1.4 invoice", "application", "pdf", filename="7.pdf")
    client, signed = shop.app.test_client(), {"Authorization": "Bearer only-for-tests"}
    assert client.post("/mail", data=bytes(mail)).status_code == 401
    loop_id = client.post("/mail", data=bytes(mail), headers=signed).json["loop"]
    return shop.db.session.get(Loop, loop_id).wait(60)


def test_an_invoice_goes_from_the_mail_to_one_payment(shop, model, tmp_path):
    session, pay = shop.db.session, call("pay", invoice=7, amount="1234.50")
    session.add(vendor := shop.Vendor(email="billing@vendor.example", iban="DE01", locale="de"))
    session.commit()
    wrong, right = (json.dumps({"invoice": 7, "lines": [n], "total": 1234.5}) for n in (1, 1234.5))
    model.says(call("payables"), [call("remember", note="Bills monthly."), pay], wrong, right)

    loop = post(shop, 1, "Please pay.")
    assert "German" in model.requests[-1]["messages"][0]["content"]
    assert "application/pdf" in json.dumps(model.requests[-1])
    for account in "DE01", "DE02":
        [made] = loop.pending_approvals
        assert made.preview == f"1.234,50\xa0€ to {account}, for invoice 7"
        vendor.iban = "DE02"
        made.approve(by="desk")
        session.commit()
        loop.wait(60)
    assert post(shop, 1, "Please pay.") is loop

    model.says(call("payables"), pay, right)
    assert post(shop, 2, "A reminder.").output == loop.output
    assert "Bills monthly." in model.requests[-1]["messages"][0]["content"]
    assert post(shop, 3, "We have a new bank account.").output.startswith("Please call us")
    assert (tmp_path / "bank.py.log").read_text() == "DE02 1234.50\n"
    assert [str(entry.total) for entry in shop.Entry.query] == ["1234.50"]
