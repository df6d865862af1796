"""Describes the public API. `python -m tests.release.api` rewrites api.txt with that."""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from enum import Enum
from pathlib import Path

import click

import flask_solidloop
import flask_solidloop.testing
from flask_solidloop.cli import commands
from flask_solidloop.config import PREFIX, Settings
from flask_solidloop.testing import fixtures

PINNED = Path(__file__).with_suffix(".txt")
HEADER = """\
# The public API of Flask-SolidLoop. The manual shows every name here, and a program that follows
# the manual keeps working. Written by `python -m tests.release.api`.
"""
PROTOCOLS = ("__call__", "__enter__", "__iter__", "__len__", "__contains__")
OF_OTHER_LIBRARIES = ("metadata", "registry", "type_annotation_map", "handle_request")
HANDED_TO_USERS = ("Pruned", "Stack", "ToolRun", "Turn", "Update")


def describe():
    sections = {
        "flask_solidloop": _module(flask_solidloop),
        "flask_solidloop.testing": _module(flask_solidloop.testing),
        "flask_solidloop.testing.fixtures": _fixtures(),
        "commands": _commands(),
        "settings": [f"{name} = {default!r}" for name, default in settings().items()],
    }
    return HEADER + "".join(
        f"\n[{title}]\n" + "".join(f"{line}\n" for line in lines)
        for title, lines in sections.items()
    )


def settings():
    return {PREFIX + each.name.upper(): each.default for each in dataclasses.fields(Settings)}


def parameters(command):
    return [each for each in command.params if not getattr(each, "hidden", False)]


def members(cls):
    """The public names of a class and of its instances, as far as they are of our making."""
    found = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        found |= dict.fromkeys([*_set_on_self(base), *inspect.get_annotations(base)]) | vars(base)
    made = (
        {"__init__": cls.__init__} if _is_ours(cls.__init__) and not issubclass(cls, Enum) else {}
    )
    if flask_solidloop.Dialect in cls.__mro__[1:]:
        return made  # Users only construct a built-in dialect.
    return made | {
        name: found[name] for name in sorted(found) if name[0] != "_" or name in PROTOCOLS
    }


def undocumented(name, value):
    """What a tooltip would lack: the docstring of this name or of a method, or an argument."""
    is_class = inspect.isclass(value)
    # From the source, since dataclasses and enums make a docstring up.
    docstring = ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(value))).body[0])
    own = members(value) if is_class else {}
    function = own.pop("__init__", None) if is_class else value
    if not docstring:
        yield name
    elif function and name not in HANDED_TO_USERS:
        for argument in re.findall(r"(?:^\(|, )\**(\w+)", _signature(function, defaults=False)):
            if not re.search(rf"`\**{argument}[`=.]|^ *\**{argument}:", docstring, re.M):
                yield f"{name}({argument})"
    for member, each in own.items():
        each = getattr(each, "__func__", each)
        if inspect.isfunction(each) and member not in PROTOCOLS + OF_OTHER_LIBRARIES:
            yield from undocumented(f"{name}.{member}", each)


def _module(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield from _class(value) if inspect.isclass(value) else [name + _signature(value)]


def _class(cls):
    bases = [each.__name__ for each in cls.__mro__[1:] if _is_public_base(each)]
    yield f"class {cls.__name__}" + (f"({bases[0]})" if bases else "")
    for name, value in members(cls).items():
        value = getattr(value, "__func__", value)
        if name in OF_OTHER_LIBRARIES or (name == "__init__" and cls.__name__ in HANDED_TO_USERS):
            continue
        if isinstance(value, Enum) and issubclass(cls, Enum):
            yield f"    {name} = {value.value!r}"
        elif inspect.isfunction(value):
            yield f"    {name}{_signature(value)}"
        elif cls is flask_solidloop.Agent and not hasattr(value, "__get__") and name != "name":
            yield f"    {name} = {value!r}"
        else:
            yield f"    {name}"


def _signature(function, *, defaults=True):
    """Without types, which each Python prints in its own way. tests/typing holds those."""
    shown = []
    for each in inspect.signature(function).parameters.values():
        if options := re.fullmatch(
            r"Unpack\[(\w+)\]", str(each.annotation).removeprefix("typing.")
        ):
            declared = vars(sys.modules[function.__module__])[options[1]]
            shown += [
                inspect.Parameter(name, each.KEYWORD_ONLY, default=...)
                for name in declared.__annotations__
            ]
        elif each.name not in ("self", "cls"):
            shown.append(each.replace(annotation=each.empty))
    if not defaults:
        shown = [each.replace(default=each.empty) for each in shown]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def _set_on_self(cls):
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("flask_solidloop")


def _is_public_base(cls):
    is_exported = cls.__name__ in flask_solidloop.__all__
    return is_exported or not (_is_ours(cls) or cls in (object, typing.Generic))


def _fixtures():
    return sorted(re.findall(r"@pytest\.fixture.*\ndef (\w+)", inspect.getsource(fixtures)))


def _commands():
    for name, command in sorted(commands.commands.items()):
        yield f"flask solidloop {name}"
        for each in parameters(command):
            words = each.opts if isinstance(each, click.Option) else [each.name.upper()]
            choices = "|".join(getattr(each.type, "choices", ()))
            default = f"(default {each.default})" if type(each.default) in (int, str) else ""
            yield "    " + " ".join(filter(None, [*words, choices, default]))


if __name__ == "__main__":
    PINNED.write_text(describe())
