# ruff: noqa: F821

photo, invoice = b"a photo", b"an invoice"


def check():
    db.session.commit()
    assert loop.wait().output == "OK."
    assert Document(invoice, name="invoice.pdf") in loop.messages[0].content
