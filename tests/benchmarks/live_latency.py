"""How long text takes from the provider's socket to a loop's page in Chromium.

    python -m tests.benchmarks.live_latency [--threads 1]

PostgreSQL, a worker, gunicorn and the browser run on this machine, and so share a clock. Each word
is the time at which it was sent. The page notes the first frame that has it.
"""

import argparse
import random
import statistics
import time
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres
from tests.harness.browser import chromium, expect
from tests.harness.model import Gate
from tests.live.deployment import Deployment, start_loop

WATCH = r"""() => {
  window.delays = {};
  const note = () => {
    for (const { textContent } of document.querySelectorAll(".assistant :is(.plain, .prose)"))
      for (const sent of textContent.match(/\d{13}/g) ?? []) delays[sent] ??= Date.now() - sent;
  };
  const all = { childList: true, subtree: true };
  new MutationObserver(() => requestAnimationFrame(note)).observe(document.body, all);
}"""


class Stamp(dict):
    """A delta that is written just before it is sent."""

    def write(self):
        time.sleep(random.uniform(0.01, 0.05))
        self["content"] = f"{time.time() * 1000:.0f} "


def one_turn(shop, admin, page, words):
    gate, stamps = Gate(), [Stamp() for _ in range(words)]
    shop.model.says([gate, *(part for stamp in stamps for part in (stamp.write, stamp))])
    page.goto(start_loop(admin, "What time is it?"))
    expect(page.locator("#status")).to_have_text("running")
    page.evaluate(WATCH)
    gate.open()
    expect(page.locator("#status")).to_have_text("completed")
    page.evaluate("new Promise(requestAnimationFrame)")
    delays = page.evaluate("Object.values(delays)")
    assert len(delays) == words
    return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=8, help="of gunicorn; with 1, pages poll")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--words", type=int, default=200, help="of each turn, about 30 ms apart")
    options = parser.parse_args()
    with (
        LocalPostgres() as postgres,
        TemporaryDirectory() as folder,
        Deployment(postgres.url, folder) as shop,
        chromium() as browser,
    ):
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        shop.workers.ready()
        admin, page = shop.web(threads=options.threads) + "/solidloop", browser.new_page()
        turns = [one_turn(shop, admin, page, options.words) for _ in range(options.turns)]
    delays = [delay for turn in turns for delay in turn]
    median, slow = statistics.median(delays), statistics.quantiles(delays, n=20)[-1]
    print(f"{len(delays)} words: median {median:.0f} ms, 95% within {slow:.0f} ms")


if __name__ == "__main__":
    main()
