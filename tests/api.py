"""The public interface, as the things that need documenting."""

import inspect
from dataclasses import fields
from importlib import import_module

from fastai.callback.core import event
from fastcore.docments import docments

from fastbunch import Options
from fastbunch.cli import PIPELINES

# Others call these, and define their arguments.
HOOKS = {
    *vars(event),
    "encodes",
    "decodes",
    "setups",
    "activation",
    "state_dict",
    "load_state_dict",
    "to_detach",
    "reader",
}
PACKAGES = ["fastbunch", *(f"fastbunch.{name}" for name in PIPELINES)]


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fastbunch")


def _members(name, cls):
    """The methods and properties of a class, but no overrides."""
    for key, value in vars(cls).items():
        is_new = (
            not key.startswith("_") and key not in HOOKS and not any(hasattr(base, key) for base in cls.__mro__[1:])
        )
        if is_new and _is_ours(member := getattr(cls, key)) and inspect.isroutine(member):
            yield f"{name}.{key}", member
        elif is_new and hasattr(value, "__get__"):
            yield f"{name}.{key}", None


def public_things():
    """Each public name, with the function or class behind it, or None for a property."""
    for package in PACKAGES:
        module = import_module(package)
        for name in module.__all__:
            thing = getattr(module, name)
            is_class = inspect.isclass(thing)
            has_own_signature = inspect.isfunction(thing) or (
                is_class and ("__init__" in vars(thing) or _options(thing))
            )
            yield f"{package}.{name}", thing if has_own_signature else None
            if is_class or name.endswith("_learner"):
                yield from _members(
                    f"{package}.{name}" + "()" * (not is_class), thing if is_class else thing.__annotations__["return"]
                )


def _options(thing):
    return fields(thing) if inspect.isclass(thing) and issubclass(thing, Options) else ()


def parameters(thing):
    """Those of its signature, and those that a block takes from its `Options`."""
    found = dict(inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters)
    for each in _options(thing):
        found[each.name] = inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
    return [each for each in found.values() if each.name != "self"]


def comments(thing):
    """The comment on each parameter, wherever that is declared."""
    owners = [base for base in thing.__mro__ if base.__module__.startswith("fastbunch")] if _options(thing) else [thing]
    return {name: text for owner in reversed(owners) for name, text in docments(owner).items() if text}
