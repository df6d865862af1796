"""Rules for the source tree that import-linter and ruff cannot state."""

import ast
import re
from pathlib import Path

import flask_solidloop

PACKAGE = Path(flask_solidloop.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}


def private_names(path):
    """The underscore names that a module defines, and those that it uses on other objects."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(ast.Name("self" | "cls"), name, context):
                defined.update([name] if isinstance(context, ast.Store) else [])
            case ast.Attribute(_, name) | ast.alias(name):
                used.add(name)
    return defined, {name for name in used if name.startswith("_") and not name.endswith("__")}


def test_no_module_uses_the_underscore_names_of_another():
    names = {module: private_names(path) for module, path in SOURCES.items()}
    ours = set().union(*(defined for defined, _ in names.values()))
    foreign = {module: used & ours - defined for module, (defined, used) in names.items()}
    assert {module: sorted(used) for module, used in foreign.items() if used} == {}


def test_no_template_uses_an_underscore_name():
    templates = sorted(PACKAGE.rglob("*.html"))
    assert templates
    assert [name for path in templates for name in re.findall(r"\w+\._\w+", path.read_text())] == []
