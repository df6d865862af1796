import subprocess
import sys

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from flask_solidloop import Reply, ToolError, Usage
from flask_solidloop.engine.runtime import metrics
from flask_solidloop.testing import call, script, skip_time


@pytest.fixture(autouse=True)
def collect(monkeypatch):
    """A process can set its provider only once, so this one is patched in, before any app."""
    provider = MeterProvider([reader := InMemoryMetricReader()], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)
    monkeypatch.setattr(metrics, "instruments", metrics.Instruments(provider.get_meter("test")))

    def points_by_name():
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return {m.name.removeprefix("gen_ai.client.inference."): m.data.data_points for m in found}

    return points_by_name


def by(label, points, field="value"):
    return {point.attributes.get(label): getattr(point, field) for point in points}


def test_each_request_is_timed_and_its_tokens_are_counted(site, collect):
    site.tools.tool(lambda: "42", name="look")
    first = Reply(tool_calls=[call("look")], usage=Usage(100, 7, cached=60))
    script(agent := site.agent(), first, Reply("Done.", usage=Usage(120, 3)), httpx.Response(400))
    site.run(agent), site.run(agent)

    found = collect()
    assert by("error.type", found["duration"], "count") == {None: 2, "400": 1}
    totals = {name: points[0].value for name, points in found.items() if name.startswith("usage")}
    assert totals == {
        "usage.input_tokens": 220,
        "usage.output_tokens": 10,
        "usage.cache_read.input_tokens": 60,
    }
    (sizes,) = found["operation.input_tokens"]
    assert (sizes.min, sizes.max, found["time_to_first_chunk"][0].count) == (100, 120, 2)
    assert sizes.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.agent.name": "Support",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "test",
        "gen_ai.response.model": "test",
        "server.address": "model.test",
        "server.port": 80,
    }


def test_only_a_tool_that_ran_is_timed(site, collect):
    @site.tools.tool
    def look() -> str:
        raise ToolError("Not found.")

    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)
    script(agent := site.agent(), [call("look"), call("invented"), call("refund")])
    site.run(agent)
    (point,) = collect()["gen_ai.execute_tool.duration"]
    assert (point.attributes["gen_ai.tool.name"], point.count) == ("look", 1)
    assert "error.type" in point.attributes


def test_gauges_show_loops_and_the_backlog_with_no_worker(site, collect):
    script(agent := site.agent(), "Done.")
    site.run(agent), site.start(agent), site.start(agent)
    skip_time(90)
    found = collect()
    loops = by("solidloop.loop.status", found["solidloop.loops"])
    assert (loops["queued"], loops["completed"], loops["failed"]) == (2, 1, 0)
    assert by("solidloop.queue", found["solidloop.backlog.size"]) == {"llm": 2, "tool": 0}
    ages = by("solidloop.queue", found["solidloop.backlog.age"])
    assert (ages["llm"] >= 90, ages["tool"]) == (True, 0)


def test_gauges_have_no_value_while_the_database_cannot_be_read(make_site, collect, caplog):
    site = make_site()
    site.sql("ALTER TABLE solid_loop.loops RENAME TO away")
    found = collect()
    site.sql("ALTER TABLE solid_loop.away RENAME TO loops")
    assert "solidloop.loops" not in found
    assert "A gauge cannot be read" in caplog.text


def test_nothing_is_measured_until_the_app_sets_a_provider():
    code = """
from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider, export
from flask_solidloop.engine.runtime import metrics
print(metrics.active())
set_meter_provider(MeterProvider([reader := export.InMemoryMetricReader()]))
metrics.active().tool_duration.record(1)
print(reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics[0].name)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["None", "gen_ai.execute_tool.duration"]
