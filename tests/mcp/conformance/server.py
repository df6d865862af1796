"""The tools, prompts and resources that the conformance suite asks a server for by name."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from flask_solidloop import CallContext, Document, Image, ToolError, Toolset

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


@toolset.tool
def test_tool_with_progress(ctx: CallContext):
    """Reports three times."""
    for done in 0, 50, 100:
        ctx.progress("Working", done=done, total=100)
    return "Done."


class UserName(BaseModel):
    name: str


class Account(BaseModel):
    username: str
    email: str


class Confirmation(BaseModel):
    ok: bool


class Colour(BaseModel):
    color: str


class Background(BaseModel):
    context: str


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


Option = Literal["option1", "option2", "option3"]
TITLED = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]


class Choices(BaseModel):
    untitledSingle: Option
    titledSingle: Annotated[str, WithJsonSchema({"type": "string", "oneOf": TITLED})]
    legacyEnum: Literal["opt1", "opt2"] = Field(json_schema_extra={"enumNames": ["One", "Two"]})
    untitledMulti: list[Option]
    titledMulti: list[Annotated[str, WithJsonSchema({"anyOf": TITLED})]]


def asking(*models):
    def ask(ctx: CallContext, message: str = "Please fill this in."):
        return f"state-ok: {[ctx.ask(message, model) for model in models]}"

    return ask


for name, models in {
    "test_elicitation": [Account],
    "test_elicitation_sep1034_defaults": [Defaults],
    "test_elicitation_sep1330_enums": [Choices],
    "test_streaming_elicitation": [UserName],
    "test_input_required_result_elicitation": [UserName],
    "test_input_required_result_request_state": [Confirmation],
    "test_input_required_result_tampered_state": [Confirmation],
    "test_input_required_result_multi_round": [UserName, Colour],
}.items():
    toolset.tool(asking(*models), name=name, description="Asks the user.")

toolset.prompt(asking(Background), name="test_input_required_result_prompt", description="Asks.")
