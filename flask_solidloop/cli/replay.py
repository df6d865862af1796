"""`flask solidloop replay`."""

import json
import pkgutil
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict
from datetime import datetime

import click
import sqlalchemy as sa
from flask.cli import with_appcontext

from flask_solidloop.cli import replay_report
from flask_solidloop.cli.agent_name import find_agent
from flask_solidloop.cli.moment import parse_moment
from flask_solidloop.engine.api.replay import loop_replay
from flask_solidloop.engine.runtime import Runtime, current_runtime
from flask_solidloop.llm.provider import Provider
from flask_solidloop.mcp.child_pool import children
from flask_solidloop.store.models import Loop

DEFAULT_LIMIT = 20
DEPARTED = 3
LOOP_ID = click.IntRange(1, 2**63 - 1)


@click.command()
@click.argument("ids", nargs=-1, type=LOOP_ID, metavar="[LOOP]...")
@click.option("--agent", "agents", multiple=True, metavar="NAME", help="This agent's loops.")
@click.option("--tenant", help="This tenant's loops.")
@click.option(
    "--since", metavar="TIME", callback=parse_moment, help="Started since: 2h, 3d, a date."
)
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=DEFAULT_LIMIT,
    show_default=True,
    help="How many of the newest that match.",
)
@click.option("--model", metavar="NAME", help="Ask this model of the provider.")
@click.option("--provider", "path", metavar="MODULE:NAME", help="Ask this Provider of your app.")
@click.option("--calls-only", is_flag=True, help="Take any wording of an answer as the same.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@with_appcontext
def replay(
    ids: Sequence[int],
    agents: Sequence[str],
    tenant: str | None,
    since: datetime | None,
    limit: int,
    model: str | None,
    path: str | None,
    calls_only: bool,
    as_json: bool,
) -> None:
    """Run stored conversations against today's agent, and show where each first departs.

    No tool or hook runs, and nothing is stored. The model's requests are billed. It exits with 0
    if all are the same, 3 if any departs, and 1 if any could not be replayed.
    """
    if bool(ids) == bool(agents or tenant or since):
        raise click.UsageError("Give either loops' ids, or any of --agent, --tenant and --since.")
    runtime, choose = current_runtime(), _provider_choice(path, model)
    with runtime.engine.connect() as connection:
        runtime.require_schema(connection)
        ids = (
            ids or connection.scalars(_matching(runtime, agents, tenant, since).limit(limit)).all()
        )
    reports = []
    try:
        for loop_id in dict.fromkeys(ids):
            reports.append(loop_replay.replay(runtime, loop_id, choose, calls_only=calls_only))
            if not as_json:
                click.echo(replay_report.of_loop(reports[-1]))
    finally:
        children.end_all()
    if as_json:
        click.echo(json.dumps(list(map(asdict, reports)), indent=2, default="{:f}".format))
    elif reports:
        click.echo(replay_report.summary(reports))
    if errors := sum(bool(report.error) for report in reports):
        raise click.ClickException(f"{errors:,} could not be replayed.")
    if not any(report.compared for report in reports):
        raise click.ClickException("Nothing was compared: no such loop has a turn of its model.")
    raise SystemExit(DEPARTED if any(report.departure for report in reports) else 0)


def _matching(
    runtime: Runtime, agents: Sequence[str], tenant: str | None, since: datetime | None
) -> sa.Select[int]:
    names = [find_agent(runtime, typed).name for typed in agents]
    newest = sa.select(Loop.id).where(Loop.steps > 0).order_by(Loop.id.desc())
    return newest.where(
        Loop.agent.in_(names) if names else sa.true(),
        Loop.tenant == tenant if tenant else sa.true(),
        Loop.created_at >= since if since else sa.true(),
    )


def _provider_choice(path: str | None, model: str | None) -> loop_replay.ChooseProvider | None:
    named = _import_provider(path) if path else None

    def choose(own: Provider) -> Provider:
        provider = copy(named or own)
        if model and model.strip() != provider.model:  # Its price and window are looked up anew.
            provider.model, provider.price, provider.context_window = model.strip(), None, None
        return provider

    return choose if named or model else None


def _import_provider(path: str) -> Provider:
    try:
        found = pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        found = error
    if not isinstance(found, Provider):
        why = found if isinstance(found, Exception) else f"It is a {type(found).__name__}"
        raise click.UsageError(
            f"--provider takes the place of a Provider in your code, such as app:candidate. {why}."
        )
    return found
