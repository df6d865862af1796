"""What jobs/ relies on in Dramatiq and dramatiq-postgres beyond their documentation."""

import threading
from queue import SimpleQueue

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq_postgres.broker import QUERIES, PostgresBroker, PostgresConsumer
from dramatiq_postgres.utils import QueryManager

from flask_solidloop.jobs import broker as ours
from flask_solidloop.jobs.thread_pool import ThreadPool
from tests.harness.model import Gate
from tests.harness.waiting import until


@pytest.fixture
def pool():
    pool = ThreadPool(StubBroker(middleware=[]), worker_threads=1, worker_timeout=10)
    pool.start()
    yield pool
    pool.stop()


def test_a_replaced_thread_ends_after_its_job_and_the_new_one_works_meanwhile(pool):
    threads, hung = SimpleQueue(), Gate()

    @dramatiq.actor(broker=pool.broker)
    def job(hangs):
        threads.put(threading.current_thread())
        if hangs:
            hung.wait()

    job.send(True)
    pool.replace_thread(stuck := threads.get(timeout=10))
    job.send(False)
    assert threads.get(timeout=10) is not stuck
    hung.open()
    until(lambda: not stuck.is_alive())


def test_a_pool_that_stops_consuming_leaves_new_jobs_in_the_queue(pool):
    job = dramatiq.actor(lambda: None, actor_name="job", broker=pool.broker)
    [consumer] = [each for each in pool.consumer_threads if each.queue_name == "default"]
    until(lambda: consumer.consumer)
    pool.stop_consuming()
    until(lambda: not consumer.is_alive())
    job.send()
    assert pool.broker.queues["default"].qsize() == 1


def test_the_stock_consumer_claims_and_waits_through_what_we_override():
    heard = []

    class Broker(PostgresBroker):
        def maybe_heartbeat(self, conn):
            heard.append("maybe_heartbeat")

        def maybe_maintenance(self, conn):
            heard.append("maybe_maintenance")

    class Wakeup(threading.Event):
        def wait(self, timeout=None):
            heard.append("wait")

    class Consumer(PostgresConsumer):
        def get_consume_conn(self):
            heard.append("get_consume_conn")

        def claim(self, limit):
            heard.append("claim")
            self.buffer += due

    broker = Broker(pool=object(), results=False, listen=False, middleware=[])
    consumer = Consumer(broker=broker, queue_name="jobs", prefetch=1, timeout=10)
    consumer.wakeup, due = Wakeup(), []
    assert next(consumer) is None
    assert heard == ["get_consume_conn", "maybe_heartbeat", "maybe_maintenance", "claim", "wait"]
    due.append(dramatiq.Message("jobs", "job", (), {}, {}))
    assert {next(consumer).message_id} == consumer.in_processing == {due[0].message_id}


def test_our_consumer_is_woken_claims_and_requeues(site):
    broker = ours.Broker(site.runtime.engine, site.executor.worker_id, threads=lambda: 1)
    broker.declare_queue("solidloop_llm")
    consumer = broker.consume("solidloop_llm", timeout=10)
    try:
        assert broker.notifier.subscriptions == {consumer.channel: {consumer.wakeup}}
        agent = site.agent()
        until(lambda: site.start(agent) and consumer.wakeup.wait(0.1))
        consumed = "SELECT message_id::text FROM dramatiq.queue WHERE state = 'consumed'"
        message = next(consumer)
        assert site.sql(consumed) == [(message.message_id,)]
        consumer.requeue([message])
        assert site.sql(consumed) == []
    finally:
        consumer.close()
        broker.close()
        broker.notifier.join(10)


def test_a_copy_of_the_queries_keeps_its_schema_when_the_original_gets_another():
    original = QueryManager(QUERIES.queries)
    copy = QueryManager(original.queries)
    original.build_queries("hosts", "own_")
    assert '"hosts"."own_queue"' in original.REQUEUE
    assert '"dramatiq"."queue"' in copy.REQUEUE
