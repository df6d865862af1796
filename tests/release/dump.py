"""`python -m tests.release.dump` writes dumps/REVISION.sql, and what it reads as in REVISION.json.

Run it for a new revision of the schema. The dump of one that was released is never written again.
"""

import json
import re
import subprocess
from datetime import timedelta
from uuid import uuid4

import sqlalchemy as sa

from flask_solidloop import Budget, Document
from flask_solidloop.store import migrations
from flask_solidloop.store.queries import leases
from flask_solidloop.testing import LocalPostgres, run_jobs
from flask_solidloop.testing.binaries import OLDEST_VERSION, find_binaries
from tests.harness.site import Site, die
from tests.release.scene import DUMPS, PICTURE, Scene, reading, refusal


def fill(site, scene):
    """Each loop's title is its state. Those that `run_jobs` or the reaper would move come last."""
    customer = site.add(site.Customer(name="Customer 1"))

    def start(title, content="Hello", agent=scene.support, **options):
        return site.start(agent, content, title=title, subject=customer, **options)

    def run(*args, **options):
        loop = start(*args, **options)
        run_jobs()
        return loop

    def die_in(trouble, title, content):
        trouble.append(die)
        start(title, content)
        site.run_until_death()

    die_in(scene.tool_trouble, "interrupted", "Call wire")
    site.reap_later()
    done = run("completed", "Call act", state={"ticket": 7}, key="ticket 7")
    site.commit(done.fork(done.messages[0]))
    site.sql("UPDATE solid_loop.loops SET title = 'forked' WHERE forked_from_id IS NOT NULL")
    site.commit(run("frozen").freeze())
    site.commit(run("stopped", "Call refund").stop())
    run("typed output", "Judge this.", scene.judge)
    run("attachments", ["Look.", PICTURE, Document(b"%PDF" * 50, name="a.pdf")], scene.thinker)
    compacted = run("compacted", "word " * 150, scene.forgetful)
    for number in range(4):
        site.commit(compacted.send(f"Part {number}: " + "word " * 150))
        run_jobs()
    run("approval", "Call refund")
    run("deferred", "Call book")
    run("children", "Call helper")
    site.sql("UPDATE solid_loop.loops SET title = 'child' WHERE parent_id IS NOT NULL")
    for title, status in ("failed", 400), ("retry", 503):
        scene.model_trouble.append(refusal(status))
        run(title)
    paused = start("paused")
    site.commit(paused.pause(), paused.send("Are you there?"), paused.send("Forget it.").cancel())
    spent = start("over budget", "Call act")
    site.commit(spent.pause(), spent.resume(budget=Budget(tokens=1)))
    start("scheduled", at=timedelta(days=7))
    site.commit(run("future message").send("Call act", at=timedelta(days=7)))
    approved, ending = run("tool job", "Call refund"), run("hook job", "Call book")

    die_in(scene.model_trouble, "claimed turn", "Hello")
    die_in(scene.tool_trouble, "claimed tool", "Call act")
    claims = site.sql(
        "SELECT claim FROM solid_loop.loops UNION SELECT claim FROM solid_loop.tool_calls"
    )
    gone = {"id": uuid4(), "hostname": "worker-1", "pid": 1, "queues": [], "threads": 2}
    with site.runtime.engine.begin() as connection:
        leases.renew(connection, gone, [claim for (claim,) in claims if claim], 15)
    site.commit(approved.pending_approvals[0].approve(by=customer), ending.stop())
    start("queued", "Call act")

    scene.client.modern("tools/list")
    scene.client.initialize()
    scene.client.legacy("tools/list")
    site.check()


def plain_sql(url, binaries):
    """With no psql commands, and none of the settings that differ between versions."""
    command = [binaries / "pg_dump", "--no-owner", "--no-privileges", "--rows-per-insert=1000"]
    sql = subprocess.check_output([*command, url.replace("+psycopg", "")], text=True)
    sql = re.sub(
        r"^(--( .*)?|\\(un)?restrict .*|SET \w+ = .*;|SELECT .*set_config.*;)\n",
        "",
        sql,
        flags=re.M,
    )
    return re.sub(r"(?<=;\n)\n+(?=CREATE |ALTER |INSERT |SELECT |$)", "", sql).lstrip()


def main():
    binaries = find_binaries(OLDEST_VERSION)
    with LocalPostgres(fsync=False, binaries=binaries) as server:
        migrations.upgrade(sa.create_engine(server.url, poolclass=sa.NullPool))
        with Site(server.url) as site:
            fill(site, scene := Scene(site))
            known = {"client_headers": scene.client.headers, "reading": reading(site)}
        sql = plain_sql(server.url, binaries)
    DUMPS.mkdir(exist_ok=True)
    (DUMPS / f"{migrations.head()}.sql").write_text(sql)
    (DUMPS / f"{migrations.head()}.json").write_text(json.dumps(known, indent=1) + "\n")


if __name__ == "__main__":
    main()
