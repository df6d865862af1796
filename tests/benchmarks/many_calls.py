"""What one tool call costs in a turn of 1,000 calls, against a turn of 20.

python -m tests.benchmarks.many_calls
"""

import time
from statistics import median

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call, script
from flask_solidloop.testing.postgres import temporary_database
from tests.harness.site import Site


def milliseconds_per_call(site: Site, agent, tool: str, calls: int, loops: int) -> float:
    began = time.perf_counter()
    for _ in range(loops):
        script(agent, [call(tool) for _ in range(calls)], "Done.")
        assert site.run(agent).output == "Done."
    return 1000 * (time.perf_counter() - began) / calls / loops


def main() -> None:
    with LocalPostgres() as postgres, temporary_database(postgres.url) as url, Site(url) as site:
        upgrade(site.runtime.engine)
        site.tools.tool(lambda: "Read.", name="read", read_only=True)
        site.tools.tool(lambda: "Written.", name="write")
        agent = site.agent()
        for tool in "read", "write":
            runs = [
                [milliseconds_per_call(site, agent, tool, *size) for size in ((20, 10), (1000, 1))]
                for _ in range(3)
            ]
            few, many = map(median, zip(*runs, strict=True))
            print(f"{tool}: {few:.1f} ms among 20, {many:.1f} among 1,000: {many / few:.2f} times")


if __name__ == "__main__":
    main()
