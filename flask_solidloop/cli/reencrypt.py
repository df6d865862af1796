"""`flask solidloop reencrypt`."""

import click
from flask.cli import with_appcontext

from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.mcp.oauth.options import require_extra


@click.command()
@with_appcontext
def reencrypt() -> None:
    """Encrypt the stored OAuth secrets with the newest key, so that older keys can go."""
    require_extra()
    from flask_solidloop.engine.oauth import keyring

    done, unreadable = keyring.reencrypt(current_runtime())
    click.echo(f"Encrypted {done:,} again.")
    if unreadable:
        raise click.ClickException(
            f"No key opens {unreadable:,} more. Add their key, or their owners will be asked to "
            "connect again."
        )
