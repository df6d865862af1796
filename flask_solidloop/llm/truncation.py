"""Notices that a server has cut a prompt without saying so, as Ollama does."""

import re

from flask_solidloop.content import text_of
from flask_solidloop.llm.chat import ModelRequest, Usage
from flask_solidloop.llm.provider_errors import Fault, ProviderError, discarded_reply

# Tokenizers split text into about these pieces first, and each then takes one token or more.
_PIECE = re.compile(r"[^\w\n]?[^\W\d]+|\d{1,3}|[^\w\s]+")
_MARGIN = 0.9
_SMALLEST_CUT_PROMPT = 1000
"""Ollama keeps half of its window, which is 2,048 tokens or more."""


def check_prompt_was_read(request: ModelRequest, usage: Usage) -> None:
    """Raise an overflow if the server counted fewer tokens than the prompt's text must have."""
    counted = usage.prompt + (usage.cached if usage.cached > usage.prompt else 0)
    if counted < _SMALLEST_CUT_PROMPT:
        return
    texts = [request.system or "", *(tool.description for tool in request.tools)]
    texts += (text_of(message.content) for message in request.messages)
    if sum(map(len, texts)) <= 4 * counted:
        return
    fewest = int(_MARGIN * sum(len(_PIECE.findall(text)) for text in texts))
    if counted < fewest:
        error = ProviderError(
            f"The server read {counted:,} tokens of a prompt that has over {fewest:,}, so it has "
            "cut the prompt. Raise its context size: for Ollama, OLLAMA_CONTEXT_LENGTH.",
            Fault.OVERFLOW,
        )
        discarded = discarded_reply(error)
        discarded.usage, discarded.window = usage, 2 * counted
        raise error
