"""`flask solidloop doctor`."""

import json
import os
import sys
from dataclasses import asdict

import click
from flask.cli import with_appcontext

from flask_solidloop.cli.checks import CHECKS, ONLINE_CHECKS, examine
from flask_solidloop.cli.checks.finding import TIMEOUT_SECONDS, Finding, Status
from flask_solidloop.engine.runtime import current_runtime

_COLOURS = {Status.OK: "green", Status.WARNING: "yellow", Status.FAULT: "red"}


@click.command(epilog=f"The checks: {', '.join(CHECKS)}.")
@click.argument(
    "checks", nargs=-1, type=click.Choice(list(CHECKS), case_sensitive=False), metavar="[CHECK]..."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--online",
    is_flag=True,
    help="Also send each provider one small request with a tool, which is billed.",
)
@with_appcontext
def doctor(checks: tuple[str, ...], as_json: bool, online: bool) -> None:
    """Check the database, the workers and the agents, and say how to fix what is wrong.

    It exits with 1 if there is a fault, and with 0 if there are at most warnings.
    """
    os.environ.setdefault("PGCONNECT_TIMEOUT", str(TIMEOUT_SECONDS))
    findings = []
    chosen = [*(checks or CHECKS), *(ONLINE_CHECKS if online else ())]
    for check, finding in examine(current_runtime(), chosen):
        findings.append({"check": check, **asdict(finding)})
        if not as_json:
            _show(check, finding)
    is_well = all(finding["status"] != Status.FAULT for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": is_well, "findings": findings}, indent=2))
    sys.exit(0 if is_well else 1)


def _show(check: str, finding: Finding) -> None:
    status = click.style(f"{finding.status:8}", fg=_COLOURS.get(finding.status))
    click.echo(f"{status} {check:9} {finding.message}")
    if finding.fix:
        click.echo(f"{'':18} Fix: {finding.fix}")
