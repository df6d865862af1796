"""Deferred tools, which a model finds with `search_tools` and calls through `use_tool`.

A request's tools never change, so the provider's prompt cache holds. Only the model sees
`use_tool`: a call is stored, approved and run under the name of the tool itself.
"""

from flask_solidloop import exact_json

SEARCH, USE = "search_tools", "use_tool"


def unwrapped(name: str, arguments: str, deferred: frozenset[str]) -> tuple[str, str]:
    """The call that one of `use_tool` stands for. Any other, or a malformed one, is unchanged."""
    if name != USE:
        return name, arguments
    try:
        outer = exact_json.loads(arguments)
    except ValueError:
        return name, arguments
    match outer:
        case {"name": str(tool), **rest} if tool in deferred and rest.keys() <= {"arguments"}:
            inner = {} if rest.get("arguments") in (None, "") else rest["arguments"]
            return tool, inner if isinstance(inner, str) else exact_json.dumps(inner)
    return name, arguments


def wrapped(name: str, arguments: str) -> str:
    """The arguments of the `use_tool` that stands for this call."""
    try:
        exact_json.loads(arguments)
    except ValueError:
        arguments = exact_json.dumps(arguments)
    return f'{{"name": {exact_json.dumps(name)}, "arguments": {arguments}}}'
