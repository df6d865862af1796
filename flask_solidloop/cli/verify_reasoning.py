"""`flask solidloop verify-reasoning`."""

import json

import click
from flask.cli import with_appcontext

from flask_solidloop.agent import NoLoop
from flask_solidloop.cli.agent_name import find_agent
from flask_solidloop.engine.runtime import Runtime, current_runtime
from flask_solidloop.engine.runtime.agent_settings import TurnSettings
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.reasoning_check import CheckResult, ReasoningCheck
from flask_solidloop.store.models import Loop

_LABELS = {True: "received", False: "NOT received", None: "cannot tell"}


@click.command("verify-reasoning")
@click.argument("agent")
@click.option(
    "--loop",
    "loop_id",
    type=click.IntRange(1, 2**63 - 1),
    metavar="ID",
    help="The loop to read settings from, if they depend on self.loop or self.subject.",
)
@with_appcontext
def verify_reasoning(agent: str, loop_id: int | None) -> None:
    """Ask AGENT's models whether their earlier reasoning reaches them.

    It sends a few short requests, and none of the agent's prompts or tools. The exit code is 0 if
    the provider and every fallback receive it.
    """
    runtime = current_runtime()
    agent = find_agent(runtime, agent).name
    settings = _settings(runtime, agent, loop_id)
    runtime.db.session.close()
    received = []
    for provider in settings.providers:
        click.echo(f"{provider.model} ({provider.dialect.name})")
        check = ReasoningCheck(provider, runtime.transport_of(agent))
        received.append(_verify(check, settings.reasoning_strategies))
    raise SystemExit(0 if all(received) else 1)


def _settings(runtime: Runtime, name: str, loop_id: int | None) -> TurnSettings:
    if loop_id is not None:
        loop = runtime.db.session.get(Loop, loop_id)
        if loop is None or loop.agent != name:
            raise ConfigurationError(f"{name} has no loop {loop_id}.")
        return TurnSettings.of(runtime.agent_of(loop))
    try:
        return TurnSettings.of(runtime.agents[name]())
    except NoLoop:
        raise ConfigurationError(
            f"{name}'s settings depend on its loop. Name one of its loops with --loop ID."
        ) from None


def _verify(check: ReasoningCheck, strategies: list[str] | None) -> bool:
    result = _test_and_print(check, strategies)
    if result.received is not False:
        return bool(result.received)
    for alternative in check.alternatives(strategies):
        if _test_and_print(check, alternative).received:
            click.echo(f"  Set reasoning_strategies = {json.dumps(alternative)}")
            break
    else:
        click.echo("  No strategy got through. Look at the server's chat template.")
    return False


def _test_and_print(check: ReasoningCheck, strategies: list[str] | None) -> CheckResult:
    result = check.test(strategies)
    label = "the default" if strategies is None else json.dumps(strategies)
    click.echo(f"  With {label}: {_LABELS[result.received]}. {result.evidence}")
    return result
