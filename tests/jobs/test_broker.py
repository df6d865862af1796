"""What we rely on in dramatiq-postgres, and how threads are shared out."""

import threading
from datetime import timedelta

from dramatiq_postgres import PostgresBroker
from psycopg_pool import ConnectionPool

from flask_solidloop.testing import call, script, skip_time
from tests.harness.model import Gate


def test_a_delayed_job_reaches_the_stock_broker_at_its_time(site):
    agent = site.agent()
    site.start(agent, at=timedelta(hours=2))
    loop = site.start(agent, at=timedelta(hours=1))
    skip_time(3600)
    with ConnectionPool(site.url.replace("+psycopg", ""), min_size=1, open=True) as pool:
        broker = PostgresBroker(pool=pool, results=False, listen=False, middleware=[])
        consumer = broker.consume("solidloop_llm", prefetch=2, timeout=10)
        first, second = next(consumer), next(consumer)
        consumer.close()
    assert (first.actor_name, first.args[1], second) == ("solidloop_turn", loop.id, None)


def test_a_worker_takes_no_more_jobs_than_it_has_threads(site):
    busy = Gate()
    agent = site.agent()
    model = script(agent, *[lambda body: busy.wait() or "Done."] * 4)
    loops = [site.start(agent) for _ in range(4)]
    site.worker(threads=2)
    site.until(lambda: len(model.requests) == 2)
    assert len(site.jobs()) == 2
    site.worker(threads=2)
    site.until(lambda: len(model.requests) == 4)
    busy.open()
    assert {loop.wait(30).output for loop in loops} == {"Done."}


def test_a_thread_keeps_its_loop_without_the_queue(site):
    threads = set()
    site.tools.tool(lambda: threads.add(threading.get_ident()), name="act")
    agent = site.agent()
    script(agent, *[call("act")] * 10, "Done.")
    site.worker()
    site.start(agent).wait(30)
    assert len(threads) == 1
    assert site.sql("SELECT last_value FROM dramatiq.queue_position_seq") == [(1,)]


def test_a_new_loop_gets_its_turn_while_a_long_one_is_still_running(site, model):
    site.tools.tool(lambda: "ok", name="act")
    model.rule = lambda body: call("act")
    endless, quick = site.agent(provider=model.provider(), max_steps=None), site.agent("Quick")
    script(quick, "Hi.")
    site.worker(threads=1)
    long = site.start(endless)
    site.until(lambda: long.steps)
    assert site.start(quick).wait(30).output == "Hi."
    steps = long.steps
    site.until(lambda: long.steps > steps)
    site.commit(long.stop())


def test_a_backlog_of_turns_does_not_starve_tool_calls(site):
    order, busy = [], Gate()
    site.tools.tool(lambda: order.append("tool"), name="act", requires_approval=True)
    asking, talking = site.agent(), site.agent("Talking")
    script(asking, call("act"), "Done.")
    script(talking, *[lambda body: busy.wait() or order.append("turn") or "Hi."] * 12)
    site.worker(threads=1)
    [approval] = site.start(asking).wait(30).pending_approvals
    loops = [site.start(talking) for _ in range(12)]
    site.until(lambda: len(site.jobs()) == 11)
    site.commit(approval.approve())
    busy.open()
    assert {loop.wait(30).output for loop in loops} == {"Hi."}
    assert order.index("tool") <= 3


def test_hung_tools_do_not_use_up_a_worker(site):
    hung = Gate()
    site.callback(hung.open)
    site.tools.tool(lambda: hung.wait(), name="hang", timeout=0.05)
    agent = site.agent()
    script(agent, *[call("hang"), "It timed out."] * 3)
    site.worker(threads=1)
    assert {site.start(agent).wait(20).output for _ in range(3)} == {"It timed out."}
