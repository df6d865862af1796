"""`flask solidloop export`."""

import click
from flask.cli import with_appcontext

from flask_solidloop.cli.replay import LOOP_ID
from flask_solidloop.engine.api import export as conversations
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.store.models import Loop


@click.command()
@click.argument("loop_id", type=LOOP_ID, metavar="LOOP")
@click.option("-o", "--output", metavar="FILE", help="By default loop-ID.json. - is stdout.")
@with_appcontext
def export(loop_id: int, output: str | None) -> None:
    """Write a loop's conversation to a file that the test kit's play_back() reads."""
    runtime = current_runtime()
    session = runtime.db.session()
    runtime.require_schema(session.connection())
    if (loop := session.get(Loop, loop_id)) is None:
        raise click.ClickException(f"There is no loop {loop_id}. It may have been pruned.")
    if not loop.messages:
        raise click.ClickException(f"Loop {loop_id} has not begun, so there is nothing to export.")
    text = conversations.export(session, loop).model_dump_json(indent=2, exclude_defaults=True)
    path = output or f"loop-{loop_id}.json"
    try:
        # A file of the default name may have been edited since.
        with click.open_file(path, "wb" if output else "xb") as file:
            file.write(f"{text}\n".encode())
    except OSError as error:
        raise click.ClickException(
            f"{path} cannot be written: {error.strerror}. Name a file with --output."
        ) from None
    if path != "-":
        click.echo(f"Wrote {path}. It holds all that was said: read it before you commit it.")
