"""Business keys, schedules and checks on worker processes that get killed."""

from datetime import timedelta

import pytest

from flask_solidloop import Loop, ToolCall
from flask_solidloop.testing import call
from tests.harness.waiting import until

pytestmark = pytest.mark.slow

LIVE_TEXT = "SELECT FROM solid_loop.live_text"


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


def test_three_workers_start_one_loop_for_each_tick_across_a_restart(site, model, fleet):
    model.rule, workers = lambda body: "Done.", fleet(CRON="*/2 * * * * *")
    started = site.db.session.query(Loop).order_by(Loop.id)
    for _ in range(2):
        processes, before = [workers.ready() for _ in range(3)], started.count()
        site.until(lambda before=before: started.count() >= before + 2)
        for process in processes:
            process.kill()
    ticks = [loop.created_at - timedelta(seconds=loop.created_at.second % 2) for loop in started]
    assert len({tick.replace(microsecond=0) for tick in ticks}) == len(ticks)


def test_text_whose_check_was_killed_reaches_no_viewer(site, model, fleet):
    workers = fleet(CHECKS=True)
    model.says(["SECRET", lambda: until(lambda: site.sql(LIVE_TEXT))], "Good.")
    workers.ready(), workers.ready()
    loop = site.start(site.agent())
    assert [each.data["text"] for each in loop.stream(include="text")] == ["Good.", "Good."]
