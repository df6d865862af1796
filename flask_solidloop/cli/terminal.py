"""Shows a loop's updates in a terminal. The model's words go to stdout, and all else to stderr."""

import json
import re
import sys
from typing import Any

import click

from flask_solidloop.update import Update

LONGEST_LINE = 400

# C0 but for tab and newline, DEL, C1, and the marks that turn the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Escape terminal control characters, each alone, so that no split in a stream hides one."""
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


class Terminal:
    def __init__(self) -> None:
        self._is_live = sys.stdout.isatty()
        """A pipe cannot take back the text of a turn that fails, so it gets whole messages."""
        self._open: str | None = None
        """The kind of text in the unfinished line."""
        self._texts: dict[int, str] = {}
        """What was last written of each message, to say which one is withdrawn."""
        self._calls: dict[int, str] = {}

    def show(self, update: Update) -> None:
        data = update.data
        match update.event:
            case "reasoning":
                self._write("reasoning", data["message"], data["text"])
            case "text" if self._is_live:
                self._write("text", data["message"], data["text"])
            case "message" if not self._is_live:
                self._write("text", data["message"], data["text"])
                self.end_line()
            case "reset" if text := self._texts.pop(data["message"], None):
                self.note(_brief(f"This text was withdrawn: {text}"), "yellow")
            case "tool":
                self._call(data)
            case "progress":
                amounts = (f"{data[key]:g}" for key in ("done", "total") if data[key] is not None)
                self.note(_brief(f"… {data['message']} {'/'.join(amounts)}"))
            case "status" if data["waiting_for"] in ("retry", "result", "limit", "provider"):
                self.note(f"Waiting for a {data['waiting_for']}.", "yellow")

    def note(self, text: str, colour: str | None = None) -> None:
        self.end_line()
        click.secho(escape_controls(text), err=True, fg=colour, dim=colour is None)

    def end_line(self) -> None:
        if self._open:
            click.echo(err=self._open == "reasoning")
        self._open = None

    def _write(self, kind: str, message_id: int, text: str) -> None:
        if kind != self._open:
            self.end_line()
        earlier = self._texts.get(message_id, "") if self._open else ""
        self._texts[message_id] = earlier + text
        self._open = kind
        if kind == "reasoning":
            click.secho(escape_controls(text), nl=False, err=True, dim=True)
        else:
            click.echo(escape_controls(text), nl=False)

    def _call(self, call: dict[str, Any]) -> None:
        status, earlier = call["status"], self._calls.get(call["call"])
        self._calls[call["call"]] = status
        if earlier is None:
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            self.note(_brief(f"→ {call['name']} {arguments}"), "cyan")
        if call["result"] is not None and status != earlier:
            how, colour = ("", "green") if status == "completed" else (f" {status}", "red")
            self.note(_brief(f"← {call['name']}{how}: {call['result']}"), colour)


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}…"
