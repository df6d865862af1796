"""`flask solidloop run`."""

import sys
from contextlib import suppress

import click
import sqlalchemy as sa
from flask.cli import with_appcontext

from flask_solidloop.cli.agent_name import find_agent
from flask_solidloop.cli.prompts import approval_deadline, prompt_for
from flask_solidloop.cli.terminal import Terminal
from flask_solidloop.engine.runtime import Runtime, current_runtime
from flask_solidloop.engine.streaming.follow import follow
from flask_solidloop.engine.streaming.viewer import Viewer
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.jobs.loop_worker import LoopWorker
from flask_solidloop.store import typed_subjects
from flask_solidloop.store.models import Loop
from flask_solidloop.store.models.base import id_of
from flask_solidloop.store.states import LoopStatus

COMPLETED, FAILED, UNFINISHED, INTERRUPTED = 0, 1, 3, 130


@click.command()
@click.argument("agent")
@click.argument("prompt")
@click.option(
    "--subject", metavar="TABLE:KEY", help="Its row, as customer:42, or text, as text:guest-7."
)
@click.option("--reasoning", is_flag=True, help="Show the model's reasoning too.")
@with_appcontext
def run(agent: str, prompt: str, subject: str | None, reasoning: bool) -> None:
    """Run AGENT on PROMPT (- reads stdin) and show it as it happens. It needs no worker.

    It exits with 0 if the loop completed, 1 if it failed or was stopped, and 3 if it paused or
    waits for a person. Ctrl-C pauses the loop.
    """
    runtime, terminal = current_runtime(), Terminal()
    loop = _start(runtime, agent, _read_stdin() if prompt == "-" else prompt, subject)
    include = frozenset(["text", "status", "tools", "progress"] + ["reasoning"] * reasoning)
    viewer, solo = Viewer(id_of(loop), include), LoopWorker(runtime, id_of(loop))
    terminal.note(f"Loop {id_of(loop)}")
    solo.start()
    try:
        _watch(runtime, viewer, terminal)
        while _is_interactive() and _prompt(runtime, id_of(loop), terminal):
            _watch(runtime, viewer, terminal)
        solo.finish()
        status = _report(runtime, id_of(loop), terminal)
    except (KeyboardInterrupt, click.Abort):
        status = INTERRUPTED
        with suppress(KeyboardInterrupt):
            _pause(runtime, loop, terminal)
            solo.finish()
    finally:
        solo.stop()
    sys.exit(status)


def _is_interactive() -> bool:
    return sys.stdin.isatty()


def _read_stdin() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise click.UsageError("The prompt on stdin is not UTF-8. Save it as that.") from None


def _start(runtime: Runtime, name: str, prompt: str, subject: str | None) -> Loop:
    agent = find_agent(runtime, name)
    try:
        about = typed_subjects.find(runtime.db, subject) if subject is not None else None
        loop = agent.start(prompt, subject=about)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    runtime.db.session.commit()
    return loop


def _watch(runtime: Runtime, viewer: Viewer, terminal: Terminal) -> None:
    runtime.db.session.rollback()
    for updates in follow(runtime, viewer):
        for update in updates:
            terminal.show(update)
    terminal.end_line()


def _prompt(runtime: Runtime, loop_id: int, terminal: Terminal) -> bool:
    loop = _read(runtime, loop_id)
    return loop is not None and prompt_for(runtime.db.session(), loop, terminal)


def _pause(runtime: Runtime, loop: Loop, terminal: Terminal) -> None:
    runtime.db.session.rollback()
    with suppress(InvalidTransition):  # It has just ended.
        loop.pause()
        runtime.db.session.commit()
        terminal.note(
            f"Loop {id_of(loop)} is paused. Running tools finish, unless you press Ctrl-C."
        )


def _report(runtime: Runtime, loop_id: int, terminal: Terminal) -> int:
    loop = _read(runtime, loop_id)
    if loop is None:
        terminal.note(f"Loop {loop_id} was deleted.", "red")
        return FAILED
    cost = "" if loop.cost is None else f", ${loop.cost:.4f}"
    spent = f"{loop.steps} turn{'s' * (loop.steps != 1)}, {loop.tokens_total:,} tokens{cost}"
    if loop.status is LoopStatus.COMPLETED:
        terminal.note(f"Completed: {spent}.")
        return COMPLETED
    detail = loop.reason or (loop.waiting_for and f"for {loop.waiting_for}")
    how = f"{loop.status.capitalize()}{f' ({detail})' if detail else ''}: {spent}."
    if loop.status.has_ended:
        terminal.note(f"{how}\n{loop.error or ''}".strip(), "red")
        return FAILED
    advice = f"Loop {loop_id} can be continued in the admin, with a worker running."
    deadlines = [approval_deadline(runtime.db.session(), call) for call in loop.pending_approvals]
    terminal.note("\n".join(filter(None, [how, loop.error, *deadlines, advice])), "yellow")
    return UNFINISHED


def _read(runtime: Runtime, loop_id: int) -> Loop | None:
    runtime.db.session.rollback()
    return runtime.db.session.scalar(sa.select(Loop).filter_by(id=loop_id))
