# ruff: noqa: F821

from flask_solidloop.config import Settings


def check():
    db.create_all()
    db.session.execute(db.delete(Order))
    db.session.add(Ticket(loop_id=loop.id))
    close_account(customer)
    assert db.session.scalars(db.select(Loop)).all() == []
    assert db.session.scalars(db.select(Ticket.loop_id)).all() == [None]
    Settings.from_config(app.config)
