"""A turn, a reaper pass and each admin page, on a large database and on a tenth of it.

    python -m tests.benchmarks.scale [--loops 100000]

Each loop has 21 messages, 21 events and 10 calls. The two databases are timed in alternation.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial

import sqlalchemy as sa

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call, script
from flask_solidloop.testing.postgres import temporary_database
from tests.admin.bulk import fill
from tests.harness.site import Site

ROUNDS, TURNS, BATCH = 15, 20, 10_000
PAGES = """
    / /alerts /charts /approvals /loops /loops?status=failed /loops?subject=customer:7
    /loops?agent=Other /loops?before=500 /loops/7 /calls /calls?status=failed /calls?function=other
    /calls/7 /messages /messages?status=failed /messages/8 /events /events?kind=inbound
    /events?outcome=failed /events/7 /servers /servers/7 /clients /clients/7"""


def filled_site(stack, server_url, loops):
    url = stack.enter_context(temporary_database(server_url))
    upgrade(sa.create_engine(url, poolclass=sa.NullPool))
    site = stack.enter_context(Site(url))
    site.solidloop.admin_auth(lambda request: "benchmark")
    site.tools.tool(lambda: "Found.", name="look")
    for done in range(0, loops, BATCH):
        fill(site.sql, loops=min(BATCH, loops - done), turns=10)
    with site.runtime.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db:
        db.exec_driver_sql("VACUUM ANALYZE")
    return site


def turns(site):
    agent = site.runtime.agents.get("Support") or site.agent()
    script(agent, *[call("look")] * (TURNS - 1), "Done.")
    assert site.run(agent).steps == TURNS


def page(path, site):
    assert site.app.test_client().get(f"/solidloop{path}").status_code == 200, path


def milliseconds(work, site):
    with site.app.app_context():
        began = time.perf_counter()
        work(site)
        return (time.perf_counter() - began) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=100_000)
    loops = parser.parse_args().loops
    works = {f"{TURNS} turns": turns, "a reaper pass": lambda site: site.solidloop.reap()}
    works |= {path: partial(page, path) for path in PAGES.split()}
    with LocalPostgres() as postgres, ExitStack() as stack:
        sites = [filled_site(stack, postgres.url, size) for size in (loops // 10, loops)]
        print(f"| ms | {loops // 10:,} loops | {loops:,} loops | ratio |")
        for name, work in works.items():
            rounds = [[milliseconds(work, site) for site in sites] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f} |", flush=True)


if __name__ == "__main__":
    main()
