"""A host that runs Dramatiq itself, on the very table that our jobs are in."""

import dramatiq
import dramatiq.broker
import pytest
from dramatiq_postgres import PostgresBroker
from dramatiq_postgres.broker import QUERIES
from psycopg_pool import ConnectionPool

from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.testing import call, script
from tests.harness.waiting import until


def test_each_side_runs_its_own_jobs_and_leaves_the_others(site, monkeypatch):
    url, mailed = site.url.replace("+psycopg", ""), []
    pool = site.enter_context(ConnectionPool(url, min_size=1, max_size=10, open=True))
    broker = PostgresBroker(pool=pool, results=False, middleware=[])
    site.callback(broker.close)
    monkeypatch.setattr(dramatiq.broker, "global_broker", broker)
    mail = dramatiq.actor(lambda text: mailed.append(text), actor_name="mail")

    site.tools.tool(lambda text: mail.send(text) and "Queued.", name="notify")
    script(agent := site.agent(), call("notify", text="From a tool."), "Done.")
    mail.send("From before.")
    site.worker()
    assert (site.start(agent).wait(30).output, mailed) == ("Done.", [])
    assert (dramatiq.get_broker(), broker.get_declared_actors()) == (broker, {"mail"})

    theirs = dramatiq.Worker(broker, worker_threads=1, worker_timeout=50)
    theirs.start()
    site.callback(theirs.stop)
    script(agent, call("notify", text="Side by side."), "Done.")
    assert site.start(agent).wait(30).output == "Done."
    until(lambda: len(mailed) == 3)
    assert sorted(mailed) == ["From a tool.", "From before.", "Side by side."]


@pytest.mark.parametrize("options", [{"schema": "jobs"}, {"prefix": "shop_"}])
def test_the_hosts_broker_may_have_its_own_table(site, options):
    site.callback(QUERIES.build_queries, "dramatiq", "")
    site.callback(PostgresBroker(url=site.url.replace("+psycopg", ""), **options).close)
    script(agent := site.agent(), "Done.")
    site.worker()
    assert site.start(agent).wait(20).output == "Done."


def test_the_host_may_replace_dramatiqs_encoder(site):
    site.callback(dramatiq.set_encoder, dramatiq.get_encoder())
    dramatiq.set_encoder(dramatiq.PickleEncoder())
    script(agent := site.agent(), "Done.")
    site.worker()
    assert site.start(agent).wait(20).output == "Done."


def test_the_upkeep_of_the_hosts_jobs_is_left_to_the_host(site):
    """It may keep dead letters for longer than the stock broker, or allow a longer silence."""
    for state in "consumed", "rejected":
        site.sql(f"""INSERT INTO dramatiq.queue (message_id, queue_name, state, mtime)
                     VALUES (gen_random_uuid(), 'mail', '{state}', now() - interval '1 year')""")
    site.tools.tool(lambda: "ok", name="act")
    script(agent := site.agent(), call("act"), "Done.")
    site.worker(queues=[Queue.LLM]), site.worker(queues=[Queue.TOOL])
    site.start(agent).wait(30)
    left = site.sql("SELECT state::text FROM dramatiq.queue ORDER BY 1")
    assert (left, site.sql("SELECT 1 FROM dramatiq.worker")) == ([("consumed",), ("rejected",)], [])
