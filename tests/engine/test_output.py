from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator

from flask_solidloop.testing import run_jobs, script
from tests.harness.site import sent


class Verdict(BaseModel):
    refund: int


@pytest.mark.parametrize("answer", ['{"refund": 5}', 'Here:\n```json\n{"refund": 5}\n```\n'])
def test_the_output_is_the_agents_type(site, answer):
    agent = site.agent(output_type=Verdict)
    model = script(agent, answer)
    loop = site.start(agent)
    assert loop.output is None
    run_jobs()
    assert loop.output == Verdict(refund=5)
    assert "refund" in model.requests[0]["response_format"]["json_schema"]["schema"]["properties"]


def test_an_answer_that_does_not_fit_goes_back_with_the_errors(site):
    agent = site.agent(output_type=Verdict)
    model = script(agent, {"refund": "all"}, {"refund": 5})
    assert site.run(agent).output == Verdict(refund=5)
    assert "- refund: Input should be a valid integer" in sent(model.requests[1])[-1][1]


def test_it_goes_back_three_times_and_no_more(site):
    agent = site.agent(output_type=Verdict)
    script(agent, *["No."] * 4, {"refund": 0})
    loop = site.run(agent)
    assert (loop.status, loop.reason, loop.steps, loop.output) == (
        "failed",
        "invalid_output",
        4,
        None,
    )
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == Verdict(refund=0)


def test_it_is_validated_once_and_reads_the_same_ever_after(site):
    class Booking(BaseModel):
        reference: UUID = Field(default_factory=uuid4)
        cents: int

        @field_validator("cents")
        @classmethod
        def from_dollars(cls, dollars):
            assert not site.notes(), "The books are closed."
            return 100 * dollars

    script(agent := site.agent(output_type=Booking), {"cents": 5})
    loop = site.run(agent)
    first = loop.output
    site.commit(site.note("closed"))
    assert (site.fresh(loop).output, first.cents) == (first, 500)
    fork = loop.fork(loop.messages[-1])
    site.commit(fork.resume())
    assert fork.output == first


def test_it_outlasts_a_change_of_its_type(site):
    script(agent := site.agent(output_type=Verdict), {"refund": 5})
    loop = site.run(agent)

    class Renamed(BaseModel):
        refund: int
        reason: str
        currency: str = "EUR"

    agent.output_type = Renamed
    assert vars(loop.output) == {"refund": 5, "reason": None, "currency": "EUR"}


class Size(Enum):
    LARGE = "large"


class Card(BaseModel):
    last_four: str


class Wire(BaseModel):
    iban: str


@dataclass
class Parcel:
    size: Size
    due: date


class Order(BaseModel):
    total: Decimal
    paid_by: list[Card | Wire]
    parcels: dict[int, Parcel]
    spot: tuple[float, float]
    tags: set[str]


def test_nested_values_keep_their_types(site):
    answer = {
        "total": "10.10",
        "paid_by": [{"iban": "NO93"}, {"last_four": "0042"}],
        "parcels": {"7": {"size": "large", "due": "2027-01-04"}},
        "spot": [59.9, 10.7],
        "tags": ["gift"],
    }
    script(agent := site.agent(output_type=Order), answer)
    assert repr(site.run(agent).output) == repr(Order.model_validate(answer))
