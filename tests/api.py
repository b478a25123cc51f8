"""The public interface as lines of text. Run this file to add new lines to public_api.txt."""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

from fastai.callback.core import event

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
PINNED = Path(__file__).with_name("public_api.txt")


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("fastbunch")


def _members(name, cls):
    """The class's own methods and properties, apart from those that override another's."""
    for key, value in vars(cls).items():
        is_new = not key.startswith("_") and key not in HOOKS and not any(hasattr(base, key) for base in cls.__bases__)
        if is_new and _is_ours(member := getattr(cls, key)) and inspect.isroutine(member):
            yield f"{name}.{key}", member
        elif is_new and hasattr(value, "__get__"):
            yield f"{name}.{key}", None


def public_things():
    """Each public name, with the function or class behind it, or None for a property."""
    for package in ["fastbunch", *(f"fastbunch.{name}" for name in PIPELINES)]:
        module = import_module(package)
        for name in module.__all__:
            thing = getattr(module, name)
            is_class = inspect.isclass(thing)
            has_own_signature = inspect.isfunction(thing) or (is_class and "__init__" in vars(thing))
            yield f"{package}.{name}", thing if has_own_signature else None
            if is_class or name.endswith("_learner"):
                yield from _members(
                    f"{package}.{name}" + "()" * (not is_class), thing if is_class else thing.__annotations__["return"]
                )


def parameters(thing):
    found = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters.values()
    return [each for each in found if each.name != "self"]


def _spelt(parameter):
    text = str(parameter.replace(annotation=parameter.empty))
    return re.sub(r"<(?:class|function) '?(?:[\w.]+\.)?(\w+).*?>", r"\1", text)


def lines():
    """A line for each name, for each parameter with its place and default, and for each flag."""
    for name, thing in public_things():
        yield name
        for place, each in enumerate(parameters(thing) if thing else ()):
            yield f"{name}({place if each.kind == each.POSITIONAL_OR_KEYWORD else '*'}: {_spelt(each)})"
    for pipeline in PIPELINES:
        for command in ("train", "check", "predict"):
            flags_of(parser := argparse.ArgumentParser(add_help=False), command, pipeline)
            yield from (f"fastbunch {command} {pipeline} {each.option_strings[0]}" for each in parser._actions)


if __name__ == "__main__":
    pinned = PINNED.read_text(encoding="utf-8").splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*pinned, *lines()})), encoding="utf-8")
