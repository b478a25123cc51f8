"""The public interface as lines of text. Run this file to add new lines to public_api.txt."""

import argparse
import inspect
import re
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path

from fastai.callback.core import event
from fastcore.docments import docments

from fastbunch import Options
from fastbunch.cli import PIPELINES, flags_of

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
# Where a long public class is split into bases that are not exported.
WITH_PUBLIC_BASES = ("fastbunch.core", "fastbunch.detection.using", "fastbunch.music.score_item")
PINNED = Path(__file__).with_name("public_api.txt")


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fastbunch")


@cache
def _exported():
    modules = [import_module(package) for package in PACKAGES]
    return {thing for module in modules for name in module.__all__ if inspect.isclass(thing := getattr(module, name))}


def _members(name, cls):
    """The methods and properties of a class and of the bases that it was split into, but no overrides."""
    own = [
        base
        for base in cls.__mro__
        if base is cls or (base.__module__.startswith(WITH_PUBLIC_BASES) and base not in _exported())
    ]
    own = [base for base in own if not any(base in other.__mro__ for other in _exported() & set(cls.__mro__[1:]))]
    others = [base for base in cls.__mro__ if base not in own]
    for key, value in {key: value for base in reversed(own) for key, value in vars(base).items()}.items():
        is_new = not key.startswith("_") and key not in HOOKS and not any(hasattr(base, key) for base in others)
        if is_new and _is_ours(member := getattr(cls, key)) and inspect.isroutine(member):
            yield f"{name}.{key}", member
        elif is_new and hasattr(value, "__get__"):
            yield f"{name}.{key}", None


def inherited():
    """The lines of the members that a class has from a base of ours. A pinned member may move there."""
    for package in PACKAGES:
        for name in (module := import_module(package)).__all__:
            for base in filter(_is_ours, getattr(getattr(module, name), "__mro__", ())[1:]):
                yield from (f"{package}.{name}.{key}" for key, value in vars(base).items() if type(value) is property)
                for member, thing in _members(f"{package}.{name}", base):
                    yield from _lines_of(member, thing and getattr(getattr(module, name), member.rpartition(".")[2]))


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
    """Those of its signature, and those that a loader takes from its `Options`."""
    found = dict(inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters)
    for each in _options(thing):
        found[each.name] = inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
    return [each for each in found.values() if each.name != "self"]


def comments(thing):
    """The comment on each parameter, wherever that is declared."""
    owners = [base for base in thing.__mro__ if base.__module__.startswith("fastbunch")] if _options(thing) else [thing]
    return {name: text for owner in reversed(owners) for name, text in docments(owner).items() if text}


def _spelt(parameter):
    text = str(parameter.replace(annotation=parameter.empty))
    return re.sub(r"<(?:class|function) '?(?:[\w.]+\.)?(\w+).*?>", r"\1", text)


def _lines_of(name, thing):
    yield name
    for place, each in enumerate(parameters(thing) if thing else ()):
        yield f"{name}({place if each.kind == each.POSITIONAL_OR_KEYWORD else '*'}: {_spelt(each)})"


def lines():
    """A line for each name, for each parameter with its place and default, and for each flag."""
    for name, thing in public_things():
        yield from _lines_of(name, thing)
    for pipeline in PIPELINES:
        for command in ("train", "check", "prepare", "evaluate", "predict"):
            flags_of(parser := argparse.ArgumentParser(add_help=False), command, pipeline)
            yield from (f"fastbunch {command} {pipeline} {each.option_strings[0]}" for each in parser._actions)


if __name__ == "__main__":
    pinned = PINNED.read_text(encoding="utf-8").splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned, *lines()})), encoding="utf-8")
