import pytest

from demo_app.services import serve
from flask_solidloop import Provider
from flask_solidloop.testing import script
from tests.llm import oracles
from tests.llm.bodies import calls_in, history_in, results_in
from tests.llm.gateway import Gateway
from tests.llm.openai_server import create_openai


@pytest.fixture
def scripted_agent(site):
    """Makes an agent with a tool `echo`, and its script. Each request is checked at the end."""
    scripts = []

    @site.tools.tool
    def echo(text: str = "", zz: int = 0, a: int = 0) -> str:
        site.note(text)
        return text

    def make(dialect, *replies, **settings):
        provider = Provider("m", dialect=dialect)
        agent = site.agent(f"Agent{len(scripts)}", **{"provider": provider} | settings)
        scripts.append(script(agent, *replies))
        return agent, scripts[-1]

    yield make
    for each in scripts:
        assert not each.replies, "a scripted reply was never asked for"
        for request, body in zip(each.http_requests, each.requests, strict=True):
            oracles.validate_as_sent(request.url, body)
            ids = [call_id for call_id, _, _ in calls_in(history_in(body))]
            assert ids == [call_id for call_id, _ in results_in(history_in(body))]
            assert all(ids.count(call_id) == 1 for call_id in ids if call_id is not None)


@pytest.fixture
def openai(monkeypatch):
    """Where the environment sends a provider with no address. Gives the requests that came."""
    app = create_openai()
    with serve(app, port=0) as address:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "only-for-tests")
        yield app.seen


@pytest.fixture
def gateway():
    with Gateway() as server:
        yield server
