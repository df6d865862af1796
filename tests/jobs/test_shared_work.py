"""Business keys, schedules and checks on worker processes that get killed."""

from collections import Counter
from functools import partial

import pytest

from flask_solidloop import ToolCall
from flask_solidloop.testing import call
from tests.harness.waiting import until

pytestmark = pytest.mark.slow

LIVE_TEXT = "SELECT FROM solid_loop.live_text"
# A loop's `created_at` comes after the scheduler reads the clock, so it may be in the next tick.
RECORD_RUNS = """
    CREATE TABLE runs (loop_id bigint, tick bigint, next_tick bigint);
    CREATE FUNCTION record_run() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO runs VALUES (NEW.last_loop_id, floor(extract(epoch FROM NEW.last_at) / 2),
                                 extract(epoch FROM NEW.next_at) / 2);
        RETURN NEW;
    END $$;
    CREATE TRIGGER record_run AFTER UPDATE ON solid_loop.schedules
        FOR EACH ROW EXECUTE FUNCTION record_run()"""
RUNS = """SELECT loops.id, loop_id, tick, next_tick
          FROM solid_loop.loops FULL JOIN runs ON loops.id = loop_id ORDER BY loop_id"""
TWO_ARE_MISSED = "SELECT FROM solid_loop.schedules WHERE next_at < now() - interval '2 seconds'"


@pytest.mark.parametrize("kills_the_payer", [False, True])
def test_twenty_loops_pay_once_through_kills(site, model, fleet, tmp_path, kills_the_payer):
    bank, workers = tmp_path / "bank", fleet()
    pay = call("pay", invoice=7, bank=str(bank))
    model.rule = lambda body: body["messages"][-1]["content"] if body["messages"][1:] else pay
    processes = [workers.ready() for _ in range(3)]
    agent = site.agent()
    loops = [agent.start("Pay it.") for _ in range(20)]
    site.commit()
    payer = int(until(lambda: bank.exists() and bank.read_text()))
    for process in processes:
        if kills_the_payer or process.pid != payer:
            process.kill()
            workers.start()
    if kills_the_payer:
        unknown = site.db.session.query(ToolCall).filter_by(status="interrupted")
        site.commit(site.until(unknown.first).complete("Paid 7.", by="desk"))
    (tmp_path / "bank.open").touch()
    results = [loop.wait(60).output for loop in loops]
    # The killed call's own model is told that its outcome is unknown.
    assert sum(result.endswith("Paid 7.") for result in results) == 20 - kills_the_payer
    assert bank.read_text() == f"{payer}\n"


def test_a_person_settles_an_approved_payment_that_was_killed_for_twenty_loops(
    site, model, fleet, tmp_path
):
    bank, workers = tmp_path / "bank", fleet(APPROVES_PAYMENTS=True)
    pay = call("pay", invoice=7, bank=str(bank))
    model.rule = lambda body: body["messages"][-1]["content"] if body["messages"][1:] else pay
    processes = {process.pid: process for process in (workers.ready(), workers.ready())}
    agent = site.agent()
    loops = [agent.start("Pay it.") for _ in range(20)]
    site.commit()

    def one_waits_for(person):
        return Counter(loop.waiting_for for loop in loops) == {person: 1, "result": 19}

    site.until(lambda: one_waits_for("approval"))
    [payment] = [each for loop in loops for each in loop.pending_approvals]
    site.commit(payment.approve(by="desk"))
    payer = int(until(lambda: bank.exists() and bank.read_text()))
    processes[payer].kill()
    processes[payer].wait()
    (tmp_path / "bank.open").touch()
    site.until(lambda: one_waits_for("decision"))
    assert (payment.status, payment.loop.waiting_for) == ("interrupted", "decision")
    site.commit(payment.complete("Paid 7.", by="desk"))

    assert [loop.wait(60).output[-7:] for loop in loops] == ["Paid 7."] * 20
    assert bank.read_text() == f"{payer}\n"


@pytest.mark.timeout(300)
def test_three_workers_start_one_loop_for_each_tick_across_a_restart(site, model, fleet):
    model.rule, workers = lambda body: "Done.", fleet(CRON="*/2 * * * * *")
    site.sql(RECORD_RUNS)
    site.callback(site.sql, "DROP FUNCTION record_run CASCADE; DROP TABLE runs")

    def has_three_in_a_row(since):
        """A stalled machine may miss a tick, as in downtime, so the test waits for a stretch."""
        ticks = {run.tick for run in site.sql(RUNS)[since:]}
        return any({tick + 1, tick + 2} <= ticks for tick in ticks)

    for _ in range(2):
        before = len(site.sql(RUNS))
        processes = [workers.ready() for _ in range(3)]
        until(partial(has_three_in_a_row, before), 60)
        for process in processes:
            process.kill()
        until(lambda: site.sql(TWO_ARE_MISSED))
    runs = site.sql(RUNS)
    assert len({run.tick for run in runs}) == len(runs)
    # Each tick that was spent has its loop, and leaves the very next one due.
    assert [(run.id, run.tick + 1) for run in runs] == [(r.loop_id, r.next_tick) for r in runs]


def test_text_whose_check_was_killed_reaches_no_viewer(site, model, fleet):
    workers = fleet(CHECKS=True)
    model.says(["SECRET", lambda: until(lambda: site.sql(LIVE_TEXT))], "Good.")
    workers.ready(), workers.ready()
    loop = site.start(site.agent())
    assert [each.data["text"] for each in loop.stream(include="text")] == ["Good.", "Good."]
