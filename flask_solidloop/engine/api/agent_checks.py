"""Finds the mistakes in an agent's class that would otherwise pass in silence."""

import inspect
from difflib import get_close_matches

from flask_solidloop.agent import Agent, AnyAgent, overrides
from flask_solidloop.engine.runtime.agent_settings import SETTINGS, checked
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.signature import accepts

_HOOKS = [name for name in vars(Agent) if name.startswith(("on_", "check_", "configure_"))]
_NAMES_IN_OTHER_LIBRARIES = {
    "instructions": "system_prompt",
    "model": "provider",
    "tools": "mcps",
    "toolsets": "mcps",
}


def check_class(agent: type[AnyAgent]) -> None:
    """Checks what can be without a loop. A `provider` may yet be assigned."""
    for name in SETTINGS:
        value = getattr(agent, name)
        is_property = hasattr(value, "__get__") and not callable(value)
        if not is_property and (value is not None or name != "provider"):
            checked(agent, name, value)
    for name in (name for name in _HOOKS if overrides(agent, name)):
        _check_hook(agent, name)
    context = inspect.getattr_static(agent, "context")
    if inspect.isgeneratorfunction(context) or not callable(context):
        raise ConfigurationError(
            f"{agent.__name__}.context must return a context manager. Write it as a method under "
            "@contextmanager, or if it is for your own use, give it another name."
        )
    for name in sorted(set(vars(agent)) - set(dir(Agent))):
        _check_spelling(agent, name)


def _check_hook(agent: type[AnyAgent], name: str) -> None:
    hook, wanted = inspect.getattr_static(agent, name), inspect.signature(getattr(Agent, name))
    advice = f"Write def {name}({', '.join(wanted.parameters)})."
    if inspect.iscoroutinefunction(getattr(agent, name)):
        raise ConfigurationError(f"{agent.__name__}.{name} cannot be async. {advice}")
    if inspect.isfunction(hook) and not accepts(hook, *wanted.parameters):
        raise ConfigurationError(f"{agent.__name__}.{name} takes the wrong arguments. {advice}")


def _check_spelling(agent: type[AnyAgent], name: str) -> None:
    near = get_close_matches(name, [*SETTINGS, *_HOOKS], n=1, cutoff=0.85)
    meant = _NAMES_IN_OTHER_LIBRARIES.get(name) or next(iter(near), None)
    if meant and not name.startswith("_") and not overrides(agent, meant):
        raise ConfigurationError(
            f"{agent.__name__}.{name} has no effect. Did you mean {meant!r}? If it is for your "
            "own use, begin its name with an underscore."
        )
