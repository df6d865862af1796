"""The tools, prompts and resources that the conformance suite asks a server for by name."""

from typing import Annotated

from pydantic import Field

from flask_solidloop import Document, Image, ToolError, Toolset

PICTURE = Image(b"\x89PNG\r\n\x1a\n", "image/png")

toolset = Toolset("conformance", version="1.0.0")


def returning(value):
    return lambda: value


def text_file(uri):
    return Document(b"Some text.", "text/plain", name=uri)


for name, value in {
    "test_simple_text": "Some text.",
    "test_image_content": PICTURE,
    "test_audio_content": Document(b"RIFF", "audio/wav"),
    "test_embedded_resource": text_file("test://embedded-resource"),
    "test_multiple_content_types": ["Some text.", PICTURE, text_file("test://mixed")],
}.items():
    toolset.tool(returning(value), name=name, description="Returns content of one kind.")

for name, value in {
    "test_simple_prompt": "Say hello.",
    "test_prompt_with_image": [PICTURE, "What is this?"],
}.items():
    toolset.prompt(returning(value), name=name, description="Takes no arguments.")

for uri, value in {"test://static-text": "Some text.", "test://static-binary": PICTURE}.items():
    toolset.resource(uri, name=uri, description="Never changes.")(returning(value))


@toolset.tool
def test_error_handling():
    """Always fails."""
    raise ToolError("It failed, as it should.")


@toolset.tool
def routed(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]):
    """Has an argument that is repeated in a header."""
    return region


@toolset.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
def json_schema_2020_12_tool(**arguments):
    """Has a schema that must arrive whole."""
    return arguments


@toolset.prompt
def test_prompt_with_arguments(arg1: str, arg2: str):
    """Repeats its arguments."""
    return f"{arg1} and {arg2}"


@toolset.prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    """Embeds a resource."""
    return [text_file(resourceUri), "Summarise it."]


@toolset.resource("test://template/{id}/data")
def templated(id: str):
    """Repeats its id."""
    return {"id": id}
