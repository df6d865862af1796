"""Starts PostgreSQL, a worker and the web server, holds a first conversation, and waits."""

import json
import logging
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import click
import flask_migrate

from demo_app import create_app, services
from demo_app.agents import Support
from demo_app.extensions import db
from demo_app.models import Customer
from demo_app.provider import real_provider
from demo_app.seed import seed
from demo_app.stand_in.server import create_stand_in
from flask_solidloop import ConfigurationError, Loop

DATA = Path(__file__).parents[1] / "instance"
OPENING = "Where is order 1002?"
FOLLOW_UP = "Order 1001 arrived cracked. Please refund it."


@click.command()
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--data", default=DATA, type=click.Path(file_okay=False, path_type=Path))
def main(port: int, data: Path) -> None:
    """Run the demo shop until Ctrl-C. What it stores stays in the folder --data."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, stop)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    try:
        with suppress(KeyboardInterrupt), ExitStack() as running:
            run(running, port, data)
    except (ConfigurationError, OSError) as error:
        raise click.ClickException(str(error)) from None


def run(running: ExitStack, port: int, data: Path) -> None:
    # The worker builds its own app, so the settings travel in the environment.
    os.environ["FLASK_SQLALCHEMY_DATABASE_URI"] = running.enter_context(services.database(data))
    os.environ["FLASK_SECRET_KEY"] = services.secret(data / "secret-key")
    os.environ["FLASK_MCP_TOKEN"] = token = services.secret(data / "mcp-token")
    if provider := real_provider():
        click.echo(f"The agents use {provider.model}. Set DEMO_MODEL to name another.")
    else:
        stand_in = running.enter_context(services.serve(create_stand_in(), port=0))
        os.environ["FLASK_STAND_IN_URL"] = f"{stand_in}/v1"
        click.echo("Answers come from a rule-based stand-in, which is not a model. For a real one,")
        click.echo("set OPENAI_API_KEY, OPENAI_BASE_URL, ANTHROPIC_API_KEY or GEMINI_API_KEY.")

    app = create_app()
    with app.app_context():
        flask_migrate.upgrade()
        customer = seed()
        site = running.enter_context(services.serve(app, port=port))
        worker = running.enter_context(services.worker())
        click.echo("Holding a first conversation…")
        show(first_conversation(customer))

    click.echo(f"\nShop   {site}/")
    click.echo(f"Admin  {site}/solidloop/")
    click.echo(
        f"MCP    claude mcp add --transport http orders {site}/mcp/orders "
        f'--header "Authorization: Bearer {token}"'
    )
    click.echo("\nPress Ctrl-C to stop.")
    raise click.ClickException(f"The worker ended, with status {worker.wait()}.")


def first_conversation(customer: Customer) -> Loop:
    """The keys make this happen once: after a restart it finds the same conversation."""
    loop = Support.start(OPENING, subject=customer, title=OPENING, key="first")
    if loop.frozen:
        return loop
    if loop.status == "failed":  # Perhaps on a wrong key, which has been mended since.
        loop.resume()
    db.session.commit()
    with suppress(TimeoutError):
        if loop.wait(timeout=60).status == "completed":
            loop.send(FOLLOW_UP, key="second")
            db.session.commit()
            loop.wait(timeout=60)
    return loop


def show(loop: Loop) -> None:
    click.echo()
    for message in loop.messages:
        if message.role != "tool" and message.content:
            click.echo(f"{message.role:>9}  {message.content}")
        for call in message.tool_calls:
            click.secho(f"{'calls':>9}  {call.name} {json.dumps(call.arguments)}", dim=True)
    if loop.pending_approvals:
        click.echo("\nThat refund is over $50, so it waits for your approval in the admin.")
    elif loop.status != "completed":
        click.echo(f"\nThe conversation is {loop.status}. {loop.error or ''} See the admin.")


def stop(*_: object) -> None:
    # A second Ctrl-C would cut the shutdown short.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


main()
