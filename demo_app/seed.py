"""The customers and orders that a new shop starts with."""

from datetime import date, timedelta
from decimal import Decimal

from sqlalchemy import select

from demo_app.extensions import db
from demo_app.models import Customer, Order

# Number, customer, item, total, status, and days until it is due.
ORDERS = [
    (1001, 1, "Burr grinder", "89.00", "delivered", -6),
    (1002, 1, "Gooseneck kettle", "64.00", "shipped", -2),
    (1003, 1, "Paper filters, 200", "12.50", "delivered", -20),
    (1004, 1, "Glass carafe", "28.00", "processing", 4),
    (1005, 2, "Lever espresso machine", "420.00", "shipped", 2),
    (1006, 2, "Milk jug", "18.00", "processing", 5),
    (1007, 3, "Brewing scale", "45.00", "delivered", -9),
]


def seed() -> Customer:
    """Fills an empty shop, and returns the first customer."""
    if first := db.session.scalar(select(Customer).order_by(Customer.id).limit(1)):
        return first
    customers = {
        n: Customer(name=f"Customer {n}", email=f"customer{n}@example.com") for n in (1, 2, 3)
    }
    for number, owner, item, total, status, days in ORDERS:
        order = Order(number=number, item=item, total=Decimal(total), status=status)
        order.address = f"{owner} Example Street"
        order.due_on = date.today() + timedelta(days)
        customers[owner].orders.append(order)
    db.session.add_all(customers.values())
    db.session.commit()
    return customers[1]
