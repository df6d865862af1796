import pytest
from pydantic import BaseModel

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
