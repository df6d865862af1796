"""A loop's tenant and priority, and the order in which workers take jobs."""

import json
import random
from collections import Counter
from datetime import timedelta
from uuid import uuid4

import pytest

from flask_solidloop import ConfigurationError, Loop
from flask_solidloop.store.queries.lanes import Rotation
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.testing import call, script, skip_time
from tests.harness.model import Gate


def take(site, rotation, count):
    with site.runtime.engine.begin() as connection:
        messages = rotation.take(connection.exec_driver_sql, str(uuid4()), count)
    return [site.db.session.get(Loop, json.loads(each)["args"][1]) for each in messages]


def test_both_are_read_at_the_start_and_pass_to_children_and_forks(site):
    helper = site.agent("Helper", tenant="other", priority=1)
    agent = site.agent(
        tenant=property(lambda self: self.subject.name),
        priority=property(lambda self: self.loop.state["rank"]),
        mcps=[helper.as_tool("Helps.")],
    )
    script(agent, call("helper", task="Look"), "Done.")
    script(helper, "Found.")
    customer = site.add(site.Customer(name="acme"))
    loop = site.run(agent, subject=customer, state={"rank": 7})
    family = [loop, *loop.children, loop.fork(loop.messages[0])]
    assert [(each.tenant, each.priority) for each in family] == [("acme", 7)] * 3
    named = agent.start("Hello", tenant=42, priority=0)
    assert (named.tenant, named.priority) == ("42", 0)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        ({"tenant": ""}, "1 to 200 characters"),
        ({"tenant": object()}, "text, a number or a UUID"),
        ({"priority": "high"}, "a whole number"),
        ({"priority": 10**9}, "within 999,999,999"),
    ],
)
def test_a_bad_value_starts_nothing(site, given, error):
    with pytest.raises((TypeError, ValueError), match=error):
        site.agent().start("Hello", **given)
    site.commit()
    assert site.sql("SELECT id FROM solid_loop.loops") == []


def test_a_row_is_no_tenant(site):
    agent = site.agent(tenant=property(lambda self: self.subject))
    with pytest.raises(ConfigurationError, match=r"Support\.tenant must be text"):
        agent.start("Hello", subject=site.add(site.Customer()))


def test_a_key_never_finds_another_tenants_loop(site):
    agent = site.agent()
    first = site.start(agent, tenant="a", key="invoice 1")
    assert agent.start("Hello", tenant="a", key="invoice 1") is first
    with pytest.raises(ValueError, match="Another tenant"):
        agent.start("Hello", tenant="b", key="invoice 1")


@pytest.mark.parametrize("seed", range(3))
def test_priorities_go_in_order_and_tenants_in_turn(site, seed):
    chance, agents = random.Random(seed), [site.agent("One"), site.agent("Two")]
    for _ in range(60):
        tenant = chance.choices(["a", "b", "=1+1", None], [8, 1, 2, 4])[0]
        chance.choice(agents).start("Hi", tenant=tenant, priority=chance.choice([-10, 0, 9, 10]))
    site.commit()
    rotation = Rotation(Queue.LLM.value)
    taken = [loop for count in [1, 7, 1, 100] for loop in take(site, rotation, count)]
    assert len(taken) == 60
    rounds, order = Counter(), []
    for loop in taken:
        rounds[lane := (loop.priority, loop.tenant or loop.agent)] += 1
        order.append((-loop.priority, rounds[lane]))
        assert loop.id == min(
            other.id
            for other in taken[len(order) - 1 :]
            if (other.priority, other.tenant or other.agent) == lane
        )
    assert order == sorted(order)


def test_urgent_jobs_in_between_do_not_reset_the_turns_of_others(site):
    agent, rotation, served = site.agent(), Rotation(Queue.LLM.value), []
    site.commit([agent.start("Hi", tenant=tenant) for tenant in "abc" * 3])
    for _ in range(3):
        site.start(agent, tenant="urgent", priority=1)
        served += [loop.tenant for loop in take(site, rotation, 2)]
    assert (served[::2], sorted(served[1::2])) == (["urgent"] * 3, ["a", "b", "c"])


def test_a_delayed_job_and_one_of_the_first_release_get_their_turn(site):
    agent, rotation = site.agent(), Rotation(Queue.LLM.value)
    old = site.start(agent)
    site.sql("""UPDATE dramatiq.queue
                SET queue_name = 'solidloop_llm', message = message || '{"options": {}}'""")
    later = site.start(agent, priority=1, at=timedelta(hours=1))
    assert take(site, rotation, 5) == [old]
    usual = site.start(agent)
    skip_time(3600)
    assert take(site, rotation, 5) == [later, usual]


def test_a_thread_does_not_keep_to_its_loop_while_another_tenant_waits(site, model):
    site.tools.tool(lambda: "", name="look", read_only=True)
    agent, gate = site.agent(provider=model.provider()), Gate()
    model.says([gate, call("look")], "Done.", "Done.")
    importing, worker = site.start(agent, "import", tenant="a"), site.worker(threads=1)
    gate.reached()
    chat = site.start(agent, "chat", tenant="b")
    site.until(lambda: worker._executor.backlog)
    gate.open()
    assert chat.wait(30).output == importing.wait(30).output == "Done."
    assert [each["messages"][0]["content"] for each in model.requests] == [
        "import",
        "chat",
        "import",
    ]
