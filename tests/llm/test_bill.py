"""A turn's cost is all that the provider charges for it. Expected figures come from the tables."""

from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest

from flask_solidloop import Price, Provider
from flask_solidloop.llm.pricing import price_tables
from flask_solidloop.testing import script
from tests.harness.model import Gate

MILLION = 1_000_000


def rate(seller, model, key, **options):
    """Dollars for one unit, in the lowest tier."""
    entry = price_tables().find_provider_model(model, None, seller, None)[1]
    price = getattr(entry.get_prices(datetime.now(UTC), options), key)
    return getattr(price, "base", price) / (1000 if key.endswith("kcount") else MILLION)


@pytest.fixture
def turn(site):
    def run(dialect, model, body, **options):
        agent = site.agent(provider=Provider(model, dialect=dialect, **options))
        script(agent, httpx.Response(200, json=body))
        loop = site.run(agent)
        assert loop.cost == loop.messages[-1].cost
        return loop.messages[-1]

    return run


def claude(**usage):
    usage = {"input_tokens": 1000, "output_tokens": 0} | usage
    return {"content": [{"type": "text", "text": "Hi."}], "usage": usage}


def responses(*items, input_tokens=1000, **more):
    output = [*items, {"type": "message", "content": [{"text": "Hi."}]}]
    return {"output": output, "usage": {"input_tokens": input_tokens, "output_tokens": 0}, **more}


def chat(**usage):
    usage = {"prompt_tokens": 1000, "completion_tokens": 0} | usage
    return {"choices": [{"message": {"content": "Hi."}}], "usage": usage}


@pytest.mark.parametrize(
    ("usage", "units"),
    [
        ({"server_tool_use": {"web_search_requests": 3}}, {"web_searches_kcount": 3}),
        (
            {
                "cache_creation_input_tokens": 700,
                "cache_creation": {
                    "ephemeral_1h_input_tokens": 500,
                    "ephemeral_5m_input_tokens": 200,
                },
            },
            {"cache_write_1h_mtok": 500, "cache_write_mtok": 200},
        ),
        ({"iterations": [{"type": "compaction", "output_tokens": 90}]}, {"output_mtok": 90}),
    ],
)
def test_anthropics_searches_long_caches_and_compactions(turn, usage, units):
    units = {"input_mtok": 1000} | units
    expected = sum(n * rate("anthropic", "claude-opus-5", key) for key, n in units.items())
    assert turn("anthropic", "claude-opus-5", claude(**usage)).cost == expected


def test_fast_mode_and_service_tiers(turn):
    fast = turn("anthropic", "claude-opus-5", claude(speed="fast")).cost
    assert fast > turn("anthropic", "claude-opus-5", claude()).cost
    assert fast == 1000 * rate("anthropic", "claude-opus-5", "input_mtok", speed="fast")
    for dialect, body in ("openai", chat()), ("openai_responses", responses()):
        flex, usual, priority = (
            turn(dialect, "gpt-6.1-terra", body | {"service_tier": tier}).cost
            for tier in ("flex", "default", "priority")
        )
        assert flex < usual < priority


def test_a_long_context_has_its_own_rate(turn):
    cost = turn("openai_responses", "gpt-6.1-terra", responses(input_tokens=300_000)).cost
    assert cost == 2 * 300_000 * rate("openai", "gpt-6.1-terra", "input_mtok")


def test_openais_searches_count_and_its_opened_pages_do_not(turn):
    actions = [{"type": "web_search_call", "action": {"type": t}} for t in ("search", "open_page")]
    message = turn(
        "openai_responses", "gpt-6.1-terra", responses(*actions, {"type": "file_search_call"})
    )
    units = {"input_mtok": 1000, "web_searches_kcount": 1, "storage_searches_kcount": 1}
    expected = sum(n * rate("openai", "gpt-6.1-terra", key) for key, n in units.items())
    assert (message.cost, message.is_estimate) == (expected, False)


def test_a_drawn_image_is_priced_if_the_reply_counts_it_and_marked_if_not(turn):
    drawn = {"type": "image_generation_call", "id": "ig_1"}
    counted = {"image_gen": {"input_tokens": 10, "output_tokens": 4000}}
    without = turn("openai_responses", "gpt-6.1-terra", responses(drawn))
    priced = turn("openai_responses", "gpt-6.1-terra", responses(drawn, tool_usage=counted))
    assert (without.is_estimate, priced.is_estimate) == (True, False)
    assert priced.cost > without.cost + Decimal("0.1")


@pytest.mark.parametrize(
    ("model", "searches"), [("gemini-3-flash-preview", 2), ("gemini-2.5-pro", 1)]
)
def test_geminis_searches_and_the_tokens_of_its_tools(turn, model, searches):
    candidate = {"content": {"parts": [{"text": "Hi."}]}}
    candidate["groundingMetadata"] = {"webSearchQueries": ["a", "b"]}
    usage = {"promptTokenCount": 100, "toolUsePromptTokenCount": 900}
    body = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": model}
    message = turn("gemini", model, body)
    expected = 1000 * rate("google", model, "input_mtok")
    expected += searches * rate("google", model, "web_searches_kcount")
    assert (message.tokens_prompt, message.cost) == (1000, expected)


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.0133176}, "0.0133176"),
        ({"cost": 0}, "0"),
        ({"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, "0.21"),
        ({"cost": {"total_cost": 0.006}}, "0.006"),
        ({"cost_in_usd_ticks": 25_000_000}, "0.0025"),
    ],
)
def test_the_cost_that_a_gateway_reports_goes_before_the_tables(turn, usage, cost):
    assert turn("openai", "gpt-6.1-terra", chat(**usage)).cost == Decimal(cost)


def test_the_hosts_own_price_goes_before_both(turn):
    body = claude(cost=9, server_tool_use={"web_search_requests": 2})
    price = Price(input=1000, output=0, searches=10)
    assert turn("anthropic", "m", body, price=price).cost == Decimal("1.02")


@pytest.mark.parametrize("written", [[], ["Some words so far. " * 20]])
def test_a_turn_that_is_cut_off_has_an_estimated_cost(site, model, written):
    gate = Gate()
    model.says([*written, gate])
    site.worker()
    loop = site.start(site.agent(provider=model.provider(price=Price(input=1, output=1))))
    gate.reached()
    site.until(lambda: not written or site.sql("SELECT 1 FROM solid_loop.live_text"))
    site.commit(loop.stop())
    site.until(lambda: loop.cost)
    cut = site.all_messages(loop)[-1]
    assert (cut.is_estimate, cut.tokens_completion > 50) == (True, bool(written))
    assert cut.cost == loop.cost == Decimal(cut.tokens_total) / MILLION
