"""Resuming thousands of loops from the list, in Chromium, with real workers."""

import re

import pytest
from playwright.sync_api import expect

from tests.admin.test_browser import press
from tests.harness.browser import chromium
from tests.live.deployment import Deployment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FAILED_LOOPS = """
WITH loops AS (
    INSERT INTO solid_loop.loops (agent, status, reason, needs_turn, next_position, finished_at)
    SELECT 'Support', 'failed', 'retries_exhausted', true, 1, now()
    FROM generate_series(1, 5000) RETURNING id)
INSERT INTO solid_loop.messages (loop_id, position, role, status, text)
SELECT id, 0, 'user', 'completed', 'Hello' FROM loops"""


def test_5000_resume_with_progress_through_a_closed_tab_and_a_killed_worker(make_site, tmp_path):
    site = make_site()
    site.sql(FAILED_LOOPS)

    def resumed():
        return site.sql("SELECT count(*) FROM solid_loop.loops WHERE status <> 'failed'")[0][0]

    with Deployment(site.url, tmp_path) as shop, chromium() as browser:
        shop.model.rule = lambda body: "Done."
        admin, worker = shop.web(threads=4) + "/solidloop", shop.workers.start()
        with browser.new_page() as page:
            page.goto(f"{admin}/loops?status=failed")
            press(page, "Resume…")
            press(page, "Resume 5,000 loops")
            expect(page.get_by_role("status")).to_contain_text(re.compile(r"Under way: [1-9]"))
        worker.kill()
        worker.wait()
        assert 0 < resumed() < 5000

        # With no worker for model turns, the time goes to resuming alone.
        shop.workers.start("--queues", "tool")
        at_restart = resumed()
        site.until(lambda: resumed() > at_restart)
        with browser.new_page() as page:
            page.goto(f"{admin}/actions")
            page.get_by_role("link", name="of 5,000 loops").click()
            finished = re.compile(r"Finished: 5,000 of 5,000.\s+5,000 resumed")
            expect(page.get_by_role("status")).to_contain_text(finished, timeout=400_000)
    assert resumed() == 5000
    assert site.sql("SELECT count(*), count(DISTINCT loop_id) FROM solid_loop.actions") == [
        (5000, 5000)
    ]
