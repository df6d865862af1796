"""What the examples on every page take for granted. The test has already made `app`."""

# ruff: noqa: F401, F403, F405

from flask import abort, g, redirect, request, url_for
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import *
from flask_solidloop.testing import *

db = SQLAlchemy(app)
solidloop = SolidLoop(app)
orders = Toolset("orders", version="1.0.0")


class Customer(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    name = db.Column(db.Text)
    email = db.Column(db.Text)


class Order(db.Model):
    number = db.Column(db.Integer, primary_key=True)
    customer_id = db.Column(db.ForeignKey(Customer.id))
    status = db.Column(db.Text)
    total = db.Column(db.Numeric(10, 2))


@solidloop.agent
class Support(Agent):
    provider = Provider("gpt-6.1-terra")
    mcps = [orders]


db.create_all()
customer = current_user = Customer(name="Customer 1", email="customer1@example.com")
db.session.add(customer)
db.session.flush()
db.session.add(Order(number=1001, customer_id=customer.id, status="shipped", total=89))
loop = Support.start("Where is order 1001?", subject=customer)
db.session.commit()
