"""The built-in dialects. Each has a module that writes requests and one that reads replies."""

from flask_solidloop.llm.dialect import Dialect
from flask_solidloop.llm.dialects.anthropic import Anthropic
from flask_solidloop.llm.dialects.bedrock import Bedrock
from flask_solidloop.llm.dialects.gemini import Gemini
from flask_solidloop.llm.dialects.openai import OpenAI
from flask_solidloop.llm.dialects.responses import OpenAIResponses
from flask_solidloop.llm.dialects.vertex import Vertex

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect
    for dialect in (OpenAI(), OpenAIResponses(), Anthropic(), Gemini(), Bedrock(), Vertex())
}
