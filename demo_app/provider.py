"""Picks the model from the environment. `DEMO_MODEL` names another of the same provider."""

import os

from flask import current_app

from flask_solidloop import Provider

# With no dialect named, a provider uses whichever of OpenAI's two APIs its model takes tools in.
CHOICES = [
    ("OPENAI_API_KEY", None, "gpt-6.1-terra"),
    ("OPENAI_BASE_URL", None, "gpt-6.1-terra"),
    ("ANTHROPIC_API_KEY", "anthropic", "claude-sonnet-5"),
    ("GEMINI_API_KEY", "gemini", "gemini-3.5-flash"),
]


def real_provider() -> Provider | None:
    for variable, dialect, model in CHOICES:
        if os.environ.get(variable, "").strip():
            return Provider(os.environ.get("DEMO_MODEL", "").strip() or model, dialect=dialect)
    return None


def choose_provider() -> Provider:
    """A real model if there is one, or else the stand-in that `python -m demo_app` serves."""
    return real_provider() or Provider("stand-in", base_url=current_app.config["STAND_IN_URL"])
